// Runs a TVM library on .npy files, without Python. castplan checks ARM libraries with it under qemu, and it
// shows all that a server needs to do. docs/arm.md has the command that builds it.
//
//   runner LIBRARY OUTPUT_FOLDER [INPUT.npy ...]     writes OUTPUT_FOLDER/0.npy, 1.npy, ...

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;

constexpr DLDevice kCpu{kDLCPU, 0};

// Kernels take it for granted that a tensor starts on a multiple of 64 bytes.
struct AlignedMemory {
  void AllocData(DLTensor* tensor) { tensor->data = std::aligned_alloc(64, (ffi::GetDataSize(*tensor) / 64 + 1) * 64); }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

class Model {
 public:
  explicit Model(const std::string& path)
      : machine_(ffi::Module::LoadFromFile(path)->GetFunction("vm_load_executable").value()().cast<ffi::Module>()) {
    constexpr int kPooledAllocator = 2;
    machine_->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);
  }

  std::vector<ffi::Tensor> operator()(const std::vector<ffi::Tensor>& inputs) const {
    const std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
    ffi::Any result;
    machine_->GetFunction("main").value().CallPacked(arguments.data(), arguments.size(), &result);
    std::vector<ffi::Tensor> outputs;
    Flatten(result, outputs);
    return outputs;
  }

 private:
  static void Flatten(const ffi::Any& value, std::vector<ffi::Tensor>& tensors) {
    if (auto tensor = value.as<ffi::Tensor>()) {
      tensors.push_back(*tensor);
    } else if (value != nullptr) {
      for (const ffi::Any& item : value.cast<ffi::Array<ffi::Any>>()) Flatten(item, tensors);
    }
  }

  ffi::Module machine_;
};

namespace npy {

const std::string kMagic("\x93NUMPY\x01\x00", 8);
const std::string kKinds = "iuf???b";  // by DLDataTypeCode

ffi::Tensor Read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string start(kMagic.size() + 2, ' '), header;
  file.read(start.data(), start.size());
  std::getline(file, header);
  if (start.rfind(kMagic, 0) != 0 || header.find("'fortran_order': False") == std::string::npos) {
    throw std::runtime_error(path + " is not a .npy file in C order");
  }
  const std::string type = header.substr(header.find("'descr': '") + 10);  // such as "<f4"
  if (type[0] == '>' || kKinds.find(type[1]) == std::string::npos) {
    throw std::runtime_error(path + " does not hold little-endian floats, integers or booleans");
  }
  const DLDataType dtype{static_cast<uint8_t>(kKinds.find(type[1])), static_cast<uint8_t>(8 * (type[2] - '0')), 1};

  std::vector<int64_t> shape;
  std::istringstream sizes(header.substr(header.find('(') + 1));
  for (int64_t size; sizes >> size; sizes.ignore()) shape.push_back(size);

  ffi::Tensor tensor = ffi::Tensor::FromNDAlloc(AlignedMemory(), ffi::Shape(shape), dtype, kCpu);
  if (!file.read(static_cast<char*>(tensor.data_ptr()), tensor.numel() * dtype.bits / 8)) {
    throw std::runtime_error(path + " is cut short");
  }
  return tensor;
}

void Write(const std::string& path, const ffi::Tensor& tensor) {
  const DLDataType dtype = tensor.dtype();
  std::ostringstream text;
  text << "{'descr': '<" << kKinds.at(dtype.code) << dtype.bits / 8 << "', 'fortran_order': False, 'shape': (";
  for (int64_t size : tensor.shape()) text << size << ",";
  text << ")}\n";
  const std::string header = text.str();

  std::ofstream file(path, std::ios::binary);
  file << kMagic << static_cast<char>(header.size() % 256) << static_cast<char>(header.size() / 256) << header;
  file.write(static_cast<const char*>(tensor.data_ptr()), tensor.numel() * dtype.bits / 8);
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

}  // namespace npy

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " LIBRARY OUTPUT_FOLDER [INPUT.npy ...]\n";
    return 2;
  }
  try {
    const Model model(argv[1]);
    std::vector<ffi::Tensor> inputs;
    for (int i = 3; i < argc; ++i) inputs.push_back(npy::Read(argv[i]));
    const std::vector<ffi::Tensor> outputs = model(inputs);
    for (size_t i = 0; i < outputs.size(); ++i) npy::Write(argv[2] + ("/" + std::to_string(i)) + ".npy", outputs[i]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
