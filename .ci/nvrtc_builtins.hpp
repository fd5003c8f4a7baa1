// What NVRTC predeclares, so that clang-tidy can read device code as C++ with no toolkit.
// Add a built-in here when device code starts to use it.
#pragma once

#define TILEWISE_ARCHITECTURE 90
#define TILEWISE_FULL_PRECISION false
#define TILEWISE_HAS_TWINS false

#define __CUDACC_RTC__
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __forceinline__ inline
#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
struct uint2 {
  unsigned x, y;
};
struct uint3 {
  unsigned x, y, z;
};
struct uint4 {
  unsigned x, y, z, w;
};
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp(unsigned lanes = ~0U);
void __threadfence();
int __reduce_min_sync(unsigned mask, int value);
int __any_sync(unsigned lanes, int condition);
int __all_sync(unsigned lanes, int condition);
unsigned __ballot_sync(unsigned lanes, int condition);
template <class T>
T __shfl_sync(unsigned lanes, T value, int lane);
template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance);
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance);

template <class T>
T __ldg(const T* address);
template <class T>
T __ldcg(const T* address);
template <class T>
T __ldcs(const T* address);
template <class T>
T atomicAdd(T* address, T value);
void* memcpy(void* destination, const void* source, unsigned long bytes);
unsigned long __cvta_generic_to_shared(const void* address);

template <class T>
T min(T a, T b);
template <class T>
T max(T a, T b);
int __popc(unsigned bits);
int __ffs(int bits);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
unsigned __umulhi(unsigned a, unsigned b);
unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift);

float __uint_as_float(unsigned bits);
float __int_as_float(int bits);
void __nanosleep(unsigned nanoseconds);
int __float_as_int(float value);
unsigned __float_as_uint(float value);
float __double2float_rz(double value);
float __expf(float x);
float __logf(float x);
float __log2f(float x);
float __fdiv_rn(float x, float y);
float __fdividef(float x, float y);
double exp(double x);
double log(double x);
float expf(float x);
float logf(float x);
float log2f(float x);
float tanhf(float x);
float rintf(float x);
float rsqrtf(float x);
float exp2f(float x);
float expm1f(float x);
float log1pf(float x);
float erff(float x);
float sqrtf(float x);
float sinf(float x);
float cosf(float x);
float floorf(float x);
float ceilf(float x);
float truncf(float x);
float powf(float a, float b);
float fmodf(float a, float b);
float fabsf(float x);
float fmaxf(float a, float b);
float fminf(float a, float b);
float fmaf(float a, float b, float c);
