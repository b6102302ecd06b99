/* Lets loops that call exp, log, tanh, sin, cos, pow or atan2 vectorise, with the SLEEF library that torch carries.
 *
 * The generated file defines CALLS_exp, and so on, for the functions that its loops over arrays call. Each is declared
 * here to have vector forms, which are defined under the names that x86-64's vector ABI gives them. The scalar form and
 * the narrow ones fill a whole vector and call the same function, so a loop's tail has the bits of its body.
 *
 * SLEEF is looked up when the library is loaded, so the library names no path and no release of torch. What torch
 * lacks is taken from libm, lane by lane. Other compilers and processors call libm directly. */

#if defined __GNUC__ && !defined __clang__ && defined __linux__ && defined __x86_64__                   \
    && (defined __AVX512F__ || (defined __AVX2__ && defined __FMA__))                                   \
    && (CALLS_exp || CALLS_log || CALLS_tanh || CALLS_sin || CALLS_cos || CALLS_pow || CALLS_atan2)

#include <dlfcn.h>

#define TEXT_(words) #words
#define TEXT(words) TEXT_(words)

#if REAL_IS_DOUBLE
#define LIBM(name) name
#define BY_TYPE(for_float, for_double) for_double
#else
#define LIBM(name) name##f
#define BY_TYPE(for_float, for_double) for_float
#endif

typedef real Vector128 __attribute__((vector_size(16)));
typedef real Vector256 __attribute__((vector_size(32)));
#ifdef __AVX512F__
typedef real Widest __attribute__((vector_size(64)));
#define SLEEF_NAME(name, ulps) "Sleef_" #name BY_TYPE("f16_", "d8_") ulps "avx512f"
#define WITH_AVX512(code) code
#else
typedef Vector256 Widest;
#define SLEEF_NAME(name, ulps) "Sleef_" #name BY_TYPE("f8_", "d4_") ulps "avx2"
#define WITH_AVX512(code)
#endif
#define LANES_IN(vector) (int)(sizeof(vector) / sizeof(real))

static void *find_in_torch(const char *name)
{
    void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return torch ? dlsym(torch, name) : NULL;
}

/* If one lane is far from 0, SLEEF's sin and cos reduce the whole vector by another method, with other last bits. This
 * calls one of them so that no lane's result depends on its neighbours. */
INLINE Widest call_periodic(Widest (*function)(Widest), Widest x)
{
    typedef int64_t Mask __attribute__((vector_size(sizeof(Widest))));
    const real limit = BY_TYPE(125, 1e14);
    const Mask is_near = (Mask)((x < limit) & (x > -limit));
    int64_t all_near = -1;
    for (size_t word = 0; word < sizeof(Mask) / sizeof(int64_t); word++)
        all_near &= is_near[word];
    if (all_near == -1)
        return function(x);
    return (Widest)(((Mask)function((Widest)((Mask)x & is_near)) & is_near) | ((Mask)function(x) & ~is_near));
}

#define CALL(function, ...) (function)(__VA_ARGS__)

/* A function has one operand or two. These give the list of them, and the letters for it in a vector form's name. */
#define OPERANDS_1(x, y) x
#define OPERANDS_2(x, y) x, y
#define LETTERS_1 "v"
#define LETTERS_2 "vv"

/* Defines a function of the library under a symbol that the compiler's own code calls. */
#define DEFINE_AS(symbol, signature)                                                                    \
    __attribute__((visibility("hidden"), used)) signature __asm__(symbol);                              \
    signature

/* Defines the vector form that the ABI knows by a letter for its instruction set, and by its number of lanes. */
#define DEFINE_FORM(name, arity, T, letter, lanes)                                                      \
    DEFINE_AS("_ZGV" #letter "N" TEXT(lanes) LETTERS_##arity "_vectorised_" #name,                      \
              T name##_form_##letter(OPERANDS_##arity(T x, T y)))                                       \
    {                                                                                                   \
        union { T parts[sizeof(Widest) / sizeof(T)]; Widest whole; } OPERANDS_##arity(xs, ys);          \
        for (size_t part = 0; part < sizeof(Widest) / sizeof(T); part++)                                \
            OPERANDS_##arity(xs.parts[part] = x, ys.parts[part] = y);                                   \
        xs.whole = name##_widest(OPERANDS_##arity(xs.whole, ys.whole));                                 \
        return xs.parts[0];                                                                             \
    }

/* The function keeps libm's name in C, since gcc vectorises a call under a condition only if it knows the function. */
#define VECTORISE(name, arity, ulps, call)                                                              \
    real LIBM(name)(OPERANDS_##arity(real, real)) __asm__("vectorised_" #name)                          \
        __attribute__((simd("notinbranch")));                                                           \
    real name##_of_libm(OPERANDS_##arity(real, real)) __asm__(TEXT(LIBM(name)));                        \
    static Widest (*name##_of_sleef)(OPERANDS_##arity(Widest, Widest));                                 \
    __attribute__((constructor)) static void name##_find(void)                                          \
    {                                                                                                   \
        name##_of_sleef = find_in_torch(SLEEF_NAME(name, ulps));                                        \
    }                                                                                                   \
    __attribute__((noinline)) static Widest name##_by_lanes(OPERANDS_##arity(Widest x, Widest y))       \
    {                                                                                                   \
        for (int lane = 0; lane < LANES_IN(x); lane++)                                                  \
            x[lane] = name##_of_libm(OPERANDS_##arity(x[lane], y[lane]));                               \
        return x;                                                                                       \
    }                                                                                                   \
    INLINE Widest name##_widest(OPERANDS_##arity(Widest x, Widest y))                                   \
    {                                                                                                   \
        return call(name##_of_sleef ? name##_of_sleef : name##_by_lanes, OPERANDS_##arity(x, y));       \
    }                                                                                                   \
    DEFINE_AS("vectorised_" #name, real name##_scalar(OPERANDS_##arity(real x, real y)))                \
    {                                                                                                   \
        return name##_widest(OPERANDS_##arity(x - (Widest){0}, y - (Widest){0}))[0];                    \
    }                                                                                                   \
    DEFINE_FORM(name, arity, Vector128, b, BY_TYPE(4, 2))                                               \
    DEFINE_FORM(name, arity, Vector256, c, BY_TYPE(8, 4))                                               \
    DEFINE_FORM(name, arity, Vector256, d, BY_TYPE(8, 4))                                               \
    WITH_AVX512(DEFINE_FORM(name, arity, Widest, e, BY_TYPE(16, 8)))

/* "u10" is within 1 ulp. "u35" is within 3.5, and takes less than half the time for tanh and atan2. */
#if CALLS_exp
VECTORISE(exp, 1, "u10", CALL)
#endif
#if CALLS_log
VECTORISE(log, 1, "u10", CALL)
#endif
#if CALLS_tanh
VECTORISE(tanh, 1, BY_TYPE("u35", "u10"), CALL)
#endif
#if CALLS_sin
VECTORISE(sin, 1, "u10", call_periodic)
#endif
#if CALLS_cos
VECTORISE(cos, 1, "u10", call_periodic)
#endif
#if CALLS_pow
VECTORISE(pow, 2, "u10", CALL)
#endif
#if CALLS_atan2
VECTORISE(atan2, 2, BY_TYPE("u35", "u10"), CALL)
#endif

#endif
