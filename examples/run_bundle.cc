// Runs a folder that `ort-triton compile` wrote, with nothing but ONNX Runtime.
//
//   c++ -std=c++17 run_bundle.cc -I$ORT/include -L$ORT/lib -lonnxruntime -o run_bundle
//   ./run_bundle FOLDER [SIZE]
//
// Inputs are zeros, and every axis that the model leaves open has SIZE (default 1).
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

namespace {

Ort::Session open_bundle(const Ort::Env& env, const std::string& folder) {
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary((folder + "/libort_triton.so").c_str());
  try {
    options.AppendExecutionProvider_CUDA_V2(*Ort::CUDAProviderOptions());
  } catch (const Ort::Exception& error) {
    // This works only where there is no GPU: the nodes' standard ONNX bodies then run.
    std::cerr << "Trying the CPU, because the CUDA provider does not load: " << error.what()
              << "\n";
  }
  return Ort::Session(env, (folder + "/model.onnx").c_str(), options);
}

Ort::Value zeros_like(const Ort::TypeInfo& declared, int64_t open_size) {
  const auto type = declared.GetTensorTypeAndShapeInfo();
  std::vector<int64_t> shape = type.GetShape();
  std::replace(shape.begin(), shape.end(), int64_t{-1}, open_size);
  Ort::Value tensor = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(),
                                               shape.size(), type.GetElementType());
  std::memset(tensor.GetTensorMutableRawData(), 0, tensor.GetTensorSizeInBytes());
  return tensor;
}

void print(const std::string& name, const Ort::Value& tensor) {
  const auto type = tensor.GetTensorTypeAndShapeInfo();
  std::cout << name << ": shape";
  for (const int64_t size : type.GetShape()) std::cout << " " << size;
  if (type.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && type.GetElementCount()) {
    std::cout << ", first value " << *tensor.GetTensorData<float>();
  }
  std::cout << "\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: run_bundle FOLDER [SIZE]");
  const int64_t open_size = argc > 2 ? std::stoll(argv[2]) : 1;
  const Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  Ort::Session session = open_bundle(env, argv[1]);

  const auto input_names = session.GetInputNames(), output_names = session.GetOutputNames();
  std::vector<const char*> fed, fetched;
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < input_names.size(); ++i) {
    fed.push_back(input_names[i].c_str());
    inputs.push_back(zeros_like(session.GetInputTypeInfo(i), open_size));
  }
  for (const std::string& name : output_names) fetched.push_back(name.c_str());

  const std::vector<Ort::Value> outputs = session.Run(Ort::RunOptions(), fed.data(), inputs.data(),
                                                      fed.size(), fetched.data(), fetched.size());
  for (size_t i = 0; i < outputs.size(); ++i) print(output_names[i], outputs[i]);
} catch (const std::exception& error) {
  std::cerr << "run_bundle: " << error.what() << "\n";
  return 1;
}
