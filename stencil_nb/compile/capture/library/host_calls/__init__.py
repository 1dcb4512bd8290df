"""Library functions that compiled code calls as they are: Fourier transforms and linear solves.

    table           which functions those are, and each one's handler
    emit            make a `Call`, given a routine and the layout of its result
    transforms      `np.fft`, `scipy.fft` and `scipy.fftpack`
    solves          `np.linalg`, `scipy.linalg`, and a factorised sparse matrix
    lapack          short cuts past the wrappers of the quickest solvers
    factorise_once  the factors of a matrix that every step solves with

A function can be added if it changes nothing, and its arguments' shapes and types decide those of its result.
"""
