"""Draw fields and throughput, in Bokeh or as pictures."""
