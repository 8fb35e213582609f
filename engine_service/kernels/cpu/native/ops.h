// The operators' arguments. ops.py declares the same structures, field for field.
#pragma once

#include <cstdint>

enum Kind : int64_t { LINEAR, NORMALIZE, ATTENTION, COMBINE, CONVOLVE, SCAN, CHOOSE, EXPERTS, ADAPT, FINISH };
enum Activation : int64_t { NO_ACTIVATION, RELU, SILU, GELU, GELU_TANH, TANH, SIGMOID, RELU_SQUARED };
enum WeightLayout : int64_t { FLOAT32, FLOAT16, BFLOAT16, INT8, BFLOAT16_DOT, QUANTIZED };

struct Routines;

struct Norm {
  const float* weight;  // Null: no norm.
  const float* bias;
  double eps;
  int64_t centered;
};

struct LinearOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  const char* weight;
  const float* bias;
  const int32_t* order;  // The input of each of the weight's columns, or -1. Null: they are in order.
  const Routines* routines;  // For QUANTIZED.
  int64_t inputs, outputs, panels, chunks;
  int64_t stripe_bytes, panel_bytes, chunk_bytes;  // The strides of the weight's pieces.
  WeightLayout layout;
  Activation activation;
  int64_t gated;
  // A part of a projection fills some columns of its output, or multiplies what an earlier part left there.
  int64_t output_width, first_output, scales_output;
  // The weight is packed as gated, but the output gets all of its gates and then all of its values.
  int64_t parts_halves;
  Norm norm;
};

struct NormalizeOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  int64_t width, groups;
  Norm norm;
};

// scale * activation(some columns of the input), plus or times the residual.
struct CombineOp {
  Kind kind;
  const float* input;
  float* output;
  const float* residual;
  int64_t width, input_width, first_input;
  Activation activation;
  int64_t multiplies;
  double scale;
};
