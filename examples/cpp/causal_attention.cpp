// Causal attention in BF16 on the CPU, and on a GPU if there is one, checked against plain loops.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include <tilewise/tilewise.hpp>

#ifdef WITH_CUDA_RUNTIME
#include <cuda_runtime_api.h>
#endif

namespace {

constexpr std::size_t kLength = 300;
constexpr std::size_t kHeads = 2;
constexpr std::size_t kDim = 64;
constexpr double kTolerance = 1.0 / 128;  // two roundings to BF16

// (1, kLength, kHeads, kDim), holding the bits of BF16 numbers.
using Tensor = std::vector<std::uint16_t>;

struct Inputs {
  Tensor q, k, v;
};

tilewise::TensorView view(const void* data, tilewise::Device device = {}) {
  return tilewise::TensorView::contiguous(data, tilewise::DType::BFloat16,
                                          {1, kLength, kHeads, kDim}, device);
}

Tensor attend_on_cpu(const Inputs& inputs) {
  Tensor out(inputs.q.size());
  const tilewise::AttentionTensors tensors = {.q = view(inputs.q.data()),
                                              .k = view(inputs.k.data()),
                                              .v = view(inputs.v.data()),
                                              .out = view(out.data())};
  tilewise::plan(tensors, {.causal = true}).run(tensors);
  return out;
}

#ifdef WITH_CUDA_RUNTIME
void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

Tensor attend_on_gpu(const Inputs& inputs) {
  const std::size_t bytes = inputs.q.size() * sizeof(Tensor::value_type);
  const auto upload = [&](const Tensor& tensor) {
    std::shared_ptr<void> copy = allocate(bytes);
    check(cudaMemcpy(copy.get(), tensor.data(), bytes, cudaMemcpyHostToDevice));
    return copy;
  };
  const auto q = upload(inputs.q);
  const auto k = upload(inputs.k);
  const auto v = upload(inputs.v);
  const auto out = allocate(bytes);

  const tilewise::Device gpu = {tilewise::DeviceKind::Cuda, 0};
  const tilewise::AttentionTensors tensors = {.q = view(q.get(), gpu),
                                              .k = view(k.get(), gpu),
                                              .v = view(v.get(), gpu),
                                              .out = view(out.get(), gpu)};
  const tilewise::AttentionPlan plan = tilewise::plan(tensors, {.causal = true});
  const auto workspace = allocate(plan.workspace_bytes());
  plan.run(tensors, {.workspace = workspace.get(), .workspace_bytes = plan.workspace_bytes()});

  Tensor result(inputs.q.size());
  check(cudaMemcpy(result.data(), out.get(), bytes, cudaMemcpyDeviceToHost));
  return result;
}
#endif

Tensor random_tensor(unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Tensor tensor(kLength * kHeads * kDim);
  std::ranges::generate(tensor, [&] { return std::bit_cast<std::uint32_t>(normal(random)) >> 16; });
  return tensor;
}

double at(const Tensor& tensor, std::size_t row, std::size_t head, std::size_t dim) {
  return std::bit_cast<float>(std::uint32_t{tensor[(row * kHeads + head) * kDim + dim]} << 16);
}

std::vector<double> expected_row(const Inputs& inputs, std::size_t query, std::size_t head) {
  std::vector<double> row(kDim);
  double total = 0;
  for (std::size_t key = 0; key <= query; ++key) {
    double score = 0;
    for (std::size_t dim = 0; dim < kDim; ++dim) {
      score += at(inputs.q, query, head, dim) * at(inputs.k, key, head, dim);
    }
    const double weight = std::exp(score / std::sqrt(kDim));
    total += weight;
    for (std::size_t dim = 0; dim < kDim; ++dim) {
      row[dim] += weight * at(inputs.v, key, head, dim);
    }
  }
  for (double& value : row) {
    value /= total;
  }
  return row;
}

void verify(const char* device, const Inputs& inputs, const Tensor& out) {
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t query = 0; query < kLength; ++query) {
    for (std::size_t head = 0; head < kHeads; ++head) {
      const std::vector<double> expected = expected_row(inputs, query, head);
      for (std::size_t dim = 0; dim < kDim; ++dim) {
        squared_error += std::pow(at(out, query, head, dim) - expected[dim], 2);
        squared_norm += std::pow(expected[dim], 2);
      }
    }
  }
  const double error = std::sqrt(squared_error / squared_norm);
  std::cout << device << ": relative error " << error << '\n';
  if (!(error <= kTolerance)) {
    throw std::runtime_error("the result is wrong");
  }
}

void verify_gpu([[maybe_unused]] const Inputs& inputs) {
#ifdef WITH_CUDA_RUNTIME
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    std::cout << "GPU: skipped: " << cudaGetErrorString(status) << '\n';
    return;
  }
  try {
    verify("GPU", inputs, attend_on_gpu(inputs));
  } catch (const tilewise::Unavailable& error) {
    std::cout << "GPU: skipped: " << error.what() << '\n';
  }
#else
  std::cout << "GPU: skipped: built without the CUDA runtime\n";
#endif
}

}  // namespace

int main() {
  try {
    const Inputs inputs = {random_tensor(1), random_tensor(2), random_tensor(3)};
    verify("CPU", inputs, attend_on_cpu(inputs));
    verify_gpu(inputs);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
