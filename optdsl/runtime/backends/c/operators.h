/* The language's operators, and `real`, the type in which arrays are computed.
 *
 * The build defines REAL_IS_DOUBLE as 0 or 1. Everything here is free of branches once inlined, so that the loops that
 * use it vectorise. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))

INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }

/* `x`, or NaN if `y` is. In a loop where `y` stays the same, the float form is one instruction. */
INLINE float or_nanf(float x, float y) { return float_of(bits_of(x) | -(uint32_t)(y != y)); }
INLINE double or_nan(double x, double y) { return y != y ? y : x; }

#if REAL_IS_DOUBLE
typedef double real;
#else
typedef float real;
#endif

#include "sleef.h"

/* Defines the language's operators for a type. min and max pass NaN on, the sign of NaN is 0, and lerp is exact at both
 * ends. cos adds 0, or gcc would join it with the sin of the same value into a call that doesn't vectorise. */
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
    INLINE T prefix##_cos(T x) { return cos##f(x + 0); }                            \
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
DEFINE_OPERATORS(double, op, )
#else
DEFINE_OPERATORS(float, op, f)
#endif

/* pow(x, 1 / 3) to an ulp or so, for a quarter of the time that a vectorised pow takes. */
INLINE float cube_root(float x)
{
    /* Scaled towards 1, no value below is subnormal or overflows. */
    const uint32_t is_small = -(uint32_t)(x < 1);
    const float scaled = x * float_of(bits_of(0x1p-48f) + (is_small & 96 << 23));
    const float cube = scaled > 0x1p-101f ? scaled : 0x1p-101f;
    /* A third of the bits gives the root to 3%. Halley's step takes that to 2e-5, and Newton's to the last place. */
    float root = float_of((uint32_t)(int32_t)((float)(int32_t)bits_of(cube) * (1.0f / 3)) + 0x2a5119f2);
    const float cubed = root * root * root, both = cubed + cube;
    root *= (both + cube) / (both + cubed);
    root += (cube / (root * root) - root) * (1.0f / 3);
    root *= float_of(bits_of(0x1p16f) - (is_small & 32 << 23));
    const float size = fabsf(x);
    return ((size == 0) | (size == INFINITY)) ? size : float_of(bits_of(root) | -(uint32_t)!(x > 0));
}

/* pow(x, thirds / 3), for a constant `thirds` of 1, 2, -1 or -2. */
INLINE real op_pow_thirds(real x, int thirds)
{
    if (REAL_IS_DOUBLE)
        return op_pow(x, (real)thirds / 3);
    const real root = cube_root((float)x), power = thirds % 2 ? root : root * root;
    return thirds < 0 ? 1 / power : power;
}

/* pow(x, quarters / 4), for a constant `quarters` of 1, 2, 3 or 6, or the negative of one. */
INLINE real op_pow_quarters(real x, int quarters)
{
    const real base = x == -INFINITY ? INFINITY : x + 0; /* Unlike sqrt, pow ignores the sign of -0 and of -inf. */
    const real root = op_sqrt(base);
    if (quarters % 6 == 0)
        return quarters < 0 ? 1 / root / base : root * base;
    const real power = quarters % 2 == 0 ? root : quarters % 3 == 0 ? root * op_sqrt(root) : op_sqrt(root);
    return quarters < 0 ? 1 / power : power;
}
