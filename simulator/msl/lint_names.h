// The lint compiles a source as C++ for OpenCL, which has address spaces and checks them.
//
// Metal's `constant` is not OpenCL's, out of which no struct can be copied. OpenCL's global space
// has two parts that do not convert to each other, and those serve for `device` and `constant`.
#define __DEVICE __attribute__((opencl_global_device))
#define __CONSTANT const __attribute__((opencl_global_host))
#define __THREADGROUP __local

// Names that OpenCL reserves and Metal does not.
#define global global_
#define local local_
#define generic generic_
#define pipe pipe_
#define read_only read_only_
#define write_only write_only_
#define read_write read_write_
#define vec_step vec_step_
#define atomic_int atomic_int_
#define atomic_uint atomic_uint_
#define atomic_float atomic_float_
