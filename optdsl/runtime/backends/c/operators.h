/* The language's operators, and `real`, the type in which arrays are computed.
 *
 * The build defines REAL_IS_DOUBLE as 0 or 1. Everything here is free of branches once inlined, so that the loops that
 * use it vectorise. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)

INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }

/* `x`, or NaN if `y` is. In a loop where `y` stays the same, the float form is one instruction. */
INLINE float or_nanf(float x, float y) { return float_of(bits_of(x) | -(uint32_t)(y != y)); }
INLINE double or_nan(double x, double y) { return y != y ? y : x; }

/* Defines the language's operators for a type. min and max pass NaN on, the sign of NaN is 0,
 * and lerp is exact at both ends. */
#define DEFINE_OPERATORS(T, prefix, f)                                              \
    INLINE T prefix##_abs(T x) { return fabs##f(x); }                               \
    INLINE T prefix##_sign(T x) { return (x > 0 ? (T)1 : 0) - (x < 0 ? (T)1 : 0); } \
    INLINE T prefix##_square(T x) { return x * x; }                                 \
    INLINE T prefix##_sqrt(T x) { return sqrt##f(x); }                              \
    INLINE T prefix##_rsqrt(T x) { return 1 / sqrt##f(x); }                         \
    INLINE T prefix##_exp(T x) { return exp##f(x); }                                \
    INLINE T prefix##_log(T x) { return log##f(x); }                                \
    INLINE T prefix##_tanh(T x) { return tanh##f(x); }                              \
    INLINE T prefix##_sin(T x) { return sin##f(x); }                                \
    INLINE T prefix##_cos(T x) { return cos##f(x); }                                \
    INLINE T prefix##_floor(T x) { return floor##f(x); }                            \
    INLINE T prefix##_pow(T x, T y) { return pow##f(x, y); }                        \
    INLINE T prefix##_atan2(T x, T y) { return atan2##f(x, y); }                    \
    INLINE T prefix##_min(T x, T y) { return or_nan##f(y < x ? y : x, y); }         \
    INLINE T prefix##_max(T x, T y) { return or_nan##f(y > x ? y : x, y); }         \
    INLINE T prefix##_lerp(T x, T y, T weight)                                      \
    {                                                                               \
        const bool near = fabs##f(weight) < (T)0.5;                                 \
        return (near ? x : y) + (near ? weight : weight - 1) * (y - x);             \
    }

/* Arrays are computed in `real`, by op_min and its kin, and scalars in double, by op64_min and its kin. */
DEFINE_OPERATORS(double, op64, )
#if REAL_IS_DOUBLE
typedef double real;
DEFINE_OPERATORS(double, op, )
#else
typedef float real;
DEFINE_OPERATORS(float, op, f)
#endif
