// The two float32 kernels that put a dense model's weights and activations on the simulated GPU.
// Every other operation falls back to the CPU by soft placement.

#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/kernels.h"

typedef struct {
  TF_Bool transpose_a, transpose_b;
} MatMul;

static TF_Tensor* input(TF_OpKernelContext* context, int index) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* tensor;
  TF_GetInput(context, index, &tensor, status);
  TF_DeleteStatus(status);
  return tensor;
}

// Returns null when the GPU is full, having made the operation raise ResourceExhaustedError.
static TF_Tensor* output(TF_OpKernelContext* context, const int64_t* shape, int rank) {
  size_t bytes = sizeof(float);
  for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
  TF_Status* status = TF_NewStatus();
  TF_Tensor* tensor = TF_AllocateOutput(context, 0, TF_FLOAT, shape, rank, bytes, status);
  if (TF_GetCode(status) != TF_OK) TF_OpKernelContext_Failure(context, status);
  TF_DeleteStatus(status);
  return tensor;
}

static void fill(void* kernel, TF_OpKernelContext* context) {
  TF_Tensor *dims = input(context, 0), *value = input(context, 1);
  int rank = TF_TensorElementCount(dims);
  int64_t shape[rank + 1];
  for (int axis = 0; axis < rank; axis++)
    shape[axis] = TF_TensorType(dims) == TF_INT32 ? ((int32_t*)TF_TensorData(dims))[axis]
                                                  : ((int64_t*)TF_TensorData(dims))[axis];
  TF_Tensor* result = output(context, shape, rank);
  if (result) {
    float *data = TF_TensorData(result), element = *(float*)TF_TensorData(value);
    for (int64_t i = TF_TensorElementCount(result); i-- > 0;) data[i] = element;
  }
  TF_DeleteTensor(dims), TF_DeleteTensor(value), TF_DeleteTensor(result);
}

static void* create_matmul(TF_OpKernelConstruction* construction) {
  MatMul* kernel = malloc(sizeof *kernel);
  TF_Status* status = TF_NewStatus();
  TF_OpKernelConstruction_GetAttrBool(construction, "transpose_a", &kernel->transpose_a, status);
  TF_OpKernelConstruction_GetAttrBool(construction, "transpose_b", &kernel->transpose_b, status);
  TF_DeleteStatus(status);
  return kernel;
}

static void matmul(void* kernel, TF_OpKernelContext* context) {
  bool flip_a = ((MatMul*)kernel)->transpose_a, flip_b = ((MatMul*)kernel)->transpose_b;
  TF_Tensor *left = input(context, 0), *right = input(context, 1);
  int64_t rows = TF_Dim(left, flip_a), inner = TF_Dim(left, !flip_a);
  int64_t columns = TF_Dim(right, !flip_b);
  TF_Tensor* result = output(context, (int64_t[]){rows, columns}, 2);
  if (result) {
    const float *a = TF_TensorData(left), *b = TF_TensorData(right);
    float* c = TF_TensorData(result);
    memset(c, 0, TF_TensorByteSize(result));
    for (int64_t i = 0; i < rows; i++)
      for (int64_t k = 0; k < inner; k++) {
        float factor = flip_a ? a[k * rows + i] : a[i * inner + k];
        for (int64_t j = 0; j < columns; j++)
          c[i * columns + j] += factor * (flip_b ? b[j * inner + k] : b[k * columns + j]);
      }
  }
  TF_DeleteTensor(left), TF_DeleteTensor(right), TF_DeleteTensor(result);
}

static void register_for_float(const char* operation, TF_KernelBuilder* builder) {
  TF_Status* status = TF_NewStatus();
  TF_KernelBuilder_TypeConstraint(builder, "T", TF_FLOAT, status);
  TF_RegisterKernelBuilder(operation, builder, status);
  TF_DeleteStatus(status);
}

void TF_InitKernel(void) {
  TF_KernelBuilder* builder = TF_NewKernelBuilder("Fill", "GPU", NULL, fill, NULL);
  TF_KernelBuilder_HostMemory(builder, "dims");
  register_for_float("Fill", builder);
  register_for_float("MatMul", TF_NewKernelBuilder("MatMul", "GPU", create_matmul, matmul, free));
}
