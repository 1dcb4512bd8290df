// NumPy's ufuncs, where C's operators are not the same. It needs no other header.
#define DEVICE __device__ __forceinline__

namespace np {
typedef unsigned long long Bits;

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;
template <> constexpr bool is_float<double> = true;
template <class T> constexpr bool is_signed = T(-1) < T(0);

DEVICE double infinity() { return __longlong_as_double(0x7ffLL << 52); }

#define UNARY(ufunc, name)                         \
    DEVICE float ufunc(float a) { return ::name##f(a); } \
    DEVICE double ufunc(double a) { return ::name(a); }
#define BINARY(ufunc, name)                                    \
    DEVICE float ufunc(float a, float b) { return ::name##f(a, b); } \
    DEVICE double ufunc(double a, double b) { return ::name(a, b); }
UNARY(absolute, fabs) UNARY(fabs, fabs) UNARY(sqrt, sqrt) UNARY(cbrt, cbrt)
UNARY(floor, floor) UNARY(ceil, ceil) UNARY(trunc, trunc) UNARY(rint, rint)
UNARY(exp, exp) UNARY(exp2, exp2) UNARY(expm1, expm1)
UNARY(log, log) UNARY(log2, log2) UNARY(log10, log10) UNARY(log1p, log1p)
UNARY(sin, sin) UNARY(cos, cos) UNARY(tan, tan) UNARY(arcsin, asin) UNARY(arccos, acos) UNARY(arctan, atan)
UNARY(sinh, sinh) UNARY(cosh, cosh) UNARY(tanh, tanh)
UNARY(arcsinh, asinh) UNARY(arccosh, acosh) UNARY(arctanh, atanh)
BINARY(power, pow) BINARY(fmod, fmod) BINARY(hypot, hypot) BINARY(arctan2, atan2) BINARY(copysign, copysign)
#undef UNARY
#undef BINARY

// Integers wrap round and keep their width. In C, overflow is undefined and narrow types widen.
#define WRAPPING(ufunc, symbol)                         \
    template <class T> DEVICE T ufunc(T a, T b) {       \
        if constexpr (is_float<T>) return a symbol b;   \
        else return T(Bits(a) symbol Bits(b));          \
    }
WRAPPING(add, +) WRAPPING(subtract, -) WRAPPING(multiply, *)
#undef WRAPPING

template <class T> DEVICE T negative(T a) { return subtract(T(0), a); }
template <class T> DEVICE T absolute(T a) { return a < 0 ? negative(a) : a; }
template <class T> DEVICE T square(T a) { return multiply(a, a); }
template <class T> DEVICE T reciprocal(T a) { return T(1) / a; }
template <class T> DEVICE T sign(T a) { return a > 0 ? T(1) : a < 0 ? T(-1) : a == 0 ? T(0) : a; }
template <class T> DEVICE T heaviside(T a, T b) { return a > 0 ? T(1) : a < 0 ? T(0) : a == 0 ? b : a; }
template <class T> DEVICE T invert(T a) { return T(~a); }
template <class T> DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

// C's fmax and fmin drop a NaN.
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T fmax(T a, T b) { return a > b || b != b ? a : b; }
template <class T> DEVICE T fmin(T a, T b) { return a < b || b != b ? a : b; }

template <class T> DEVICE bool is_nan(T a) { return a != a; }
template <class T> DEVICE bool is_inf(T a) { return fabs(double(a)) == infinity(); }
template <class T> DEVICE bool is_finite(T a) { return fabs(double(a)) < infinity(); }
template <class T> DEVICE bool sign_bit(T a) { return copysign(T(1), a) < 0; }

template <class T> DEVICE T fmod(T a, T b) { return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b); }

// C rounds a quotient towards zero, and NumPy downwards.
template <class T> DEVICE bool overshoots(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }

template <class T> DEVICE T remainder(T a, T b) {
    const T rest = fmod(a, b);
    if constexpr (is_float<T>) {
        if (rest == 0) return copysign(T(0), b);
    }
    return overshoots(rest, b) ? add(rest, b) : rest;
}

template <class T> DEVICE T floor_divide(T a, T b) {
    const T rest = fmod(a, b);
    if constexpr (is_float<T>) {
        if (b == 0) return a / b;
        // The quotient that agrees with `remainder`, snapped to a whole number.
        const T near = (a - rest) / b - T(overshoots(rest, b)), whole = floor(near);
        return near == 0 ? copysign(T(0), a / b) : near - whole > T(0.5) ? whole + 1 : whole;
    } else {
        return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? negative(a) : T(a / b - overshoots(rest, b));
    }
}

template <class T> DEVICE T power(T a, T b) {
    T result = 1;
    for (Bits bits = b; bits; bits >>= 1, a = multiply(a, a))
        if (bits & 1) result = multiply(result, a);
    return result;
}

template <class T> DEVICE T left_shift(T a, T b) { return Bits(b) < 8 * sizeof(T) ? T(Bits(a) << b) : T(0); }
template <class T> DEVICE T right_shift(T a, T b) { return Bits(b) < 8 * sizeof(T) ? T(a >> b) : T(-(a < 0)); }

// As NumPy's cast on x86: narrow types wrap round, and what fits no register is the least integer.
template <class T> DEVICE T truncate(double a) {
    constexpr bool is_long = sizeof(T) == 8 || (sizeof(T) == 4 && !is_signed<T>);
    constexpr double limit = is_long ? 0x1p63 : 0x1p31;
    if (sizeof(T) == 8 && !is_signed<T> && a >= limit && a < 2 * limit) return T(Bits(a));
    return T((long long)(fabs(a) < limit ? a : -limit));
}

template <class T> struct Complex {
    T real, imag;

    template <class Other> DEVICE explicit operator Complex<Other>() const { return {Other(real), Other(imag)}; }
    DEVICE Complex operator-() const { return {-real, -imag}; }
    DEVICE Complex operator+(Complex b) const { return {real + b.real, imag + b.imag}; }
    DEVICE Complex operator-(Complex b) const { return {real - b.real, imag - b.imag}; }
    DEVICE Complex operator*(Complex b) const {
        return {real * b.real - imag * b.imag, real * b.imag + imag * b.real};
    }
    // Smith's way, which does not overflow where the quotient does not.
    DEVICE Complex operator/(Complex b) const {
        if (b.real == 0 && b.imag == 0) return {real / fabs(b.real), imag / fabs(b.real)};
        const bool is_flat = fabs(b.real) >= fabs(b.imag);
        const Complex top = is_flat ? *this : Complex{imag, -real}, bottom = is_flat ? b : Complex{b.imag, -b.real};
        const T slope = bottom.imag / bottom.real, scale = 1 / (bottom.real + bottom.imag * slope);
        return {(top.real + top.imag * slope) * scale, (top.imag - top.real * slope) * scale};
    }
    DEVICE bool operator==(Complex b) const { return real == b.real && imag == b.imag; }
    DEVICE bool operator!=(Complex b) const { return !(*this == b); }
};

#define OF_COMPLEX template <class T> DEVICE
OF_COMPLEX Complex<T> add(Complex<T> a, Complex<T> b) { return a + b; }
OF_COMPLEX Complex<T> multiply(Complex<T> a, Complex<T> b) { return a * b; }
OF_COMPLEX Complex<T> conjugate(Complex<T> a) { return {a.real, -a.imag}; }
OF_COMPLEX Complex<T> reciprocal(Complex<T> a) { return Complex<T>{1, 0} / a; }
OF_COMPLEX T absolute(Complex<T> a) { return hypot(a.real, a.imag); }
OF_COMPLEX bool is_nan(Complex<T> a) { return is_nan(a.real) || is_nan(a.imag); }
OF_COMPLEX bool is_inf(Complex<T> a) { return is_inf(a.real) || is_inf(a.imag); }
OF_COMPLEX bool is_finite(Complex<T> a) { return is_finite(a.real) && is_finite(a.imag); }
OF_COMPLEX Complex<T> sin(Complex<T> a) { return {sin(a.real) * cosh(a.imag), cos(a.real) * sinh(a.imag)}; }
OF_COMPLEX Complex<T> cos(Complex<T> a) { return {cos(a.real) * cosh(a.imag), -sin(a.real) * sinh(a.imag)}; }

OF_COMPLEX Complex<T> exp(Complex<T> a) {
    const T size = exp(a.real);
    return {size * cos(a.imag), a.imag == 0 ? a.imag : size * sin(a.imag)};
}

OF_COMPLEX Complex<T> sqrt(Complex<T> a) {
    if (a.real == 0 && a.imag == 0) return {0, a.imag};
    const T larger = sqrt(fabs(a.real) / 2 + absolute(a) / 2), smaller = fabs(a.imag) / (2 * larger);
    return {a.real < 0 ? smaller : larger, copysign(a.real < 0 ? larger : smaller, a.imag)};
}

OF_COMPLEX Complex<T> power(Complex<T> a, Complex<T> b) {
    if (b.imag != 0 || b.real != floor(b.real) || fabs(b.real) >= 100) {
        if (a.real == 0 && a.imag == 0 && b.real > 0) return {0, 0};
        return exp(b * Complex<T>{log(absolute(a)), arctan2(a.imag, a.real)});
    }
    Complex<T> result = {1, 0};
    for (int bits = int(fabs(b.real)); bits; bits >>= 1, a = a * a)
        if (bits & 1) result = result * a;
    return b.real < 0 ? reciprocal(result) : result;
}
#undef OF_COMPLEX
}  // namespace np
