"""The cells that speed is measured on, and `stencil-nb bench`, which times them."""
