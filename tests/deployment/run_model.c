// Runs an optimized model through onnxruntime's C API, with the directory that `onnxopt build`
// wrote.
//
//   run_model LIBRARY MODEL cpu|cuda SIZE... < input > output
//
// The model takes one float32 tensor `x` of these sizes, and gives `y`. Both travel as raw bytes.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kFirstSize = 4, kMaxRank = 8 };

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static OrtSession* open_session(OrtEnv* env, const char* library, const char* model, int on_cuda) {
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, library));
  if (on_cuda) {
    OrtCUDAProviderOptionsV2* cuda;
    check(ort->CreateCUDAProviderOptions(&cuda));
    check(ort->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda));
    ort->ReleaseCUDAProviderOptions(cuda);
  }
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static float* contents(OrtValue* tensor, size_t* count) {
  OrtTensorTypeAndShapeInfo* shape;
  void* data;
  check(ort->GetTensorTypeAndShape(tensor, &shape));
  check(ort->GetTensorShapeElementCount(shape, count));
  ort->ReleaseTensorTypeAndShapeInfo(shape);
  check(ort->GetTensorMutableData(tensor, &data));
  return data;
}

int main(int argc, char** argv) {
  const int rank = argc - kFirstSize;
  int64_t sizes[kMaxRank];
  if (rank < 1 || rank > kMaxRank) return 2;
  for (int axis = 0; axis < rank; ++axis) sizes[axis] = atoll(argv[kFirstSize + axis]);

  OrtEnv* env;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "run_model", &env));
  OrtSession* session = open_session(env, argv[1], argv[2], strcmp(argv[3], "cuda") == 0);

  OrtAllocator* allocator;
  OrtValue *x, *y = NULL;
  size_t count;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(
      ort->CreateTensorAsOrtValue(allocator, sizes, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
  float* values = contents(x, &count);
  if (fread(values, sizeof(float), count, stdin) != count) return 2;

  const char *input = "x", *output = "y";
  check(ort->Run(session, NULL, &input, (const OrtValue* const*)&x, 1, &output, 1, &y));
  values = contents(y, &count);
  fwrite(values, sizeof(float), count, stdout);

  ort->ReleaseValue(x);
  ort->ReleaseValue(y);
  ort->ReleaseSession(session);
  ort->ReleaseEnv(env);
  return 0;
}
