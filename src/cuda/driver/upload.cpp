#include "cuda/driver/upload.hpp"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/driver/driver.hpp"

namespace tilewise::cuda {
namespace {

// Pinning is slow, so most uploads should find one size enough.
std::size_t block_bytes(std::size_t bytes) {
  constexpr std::size_t kLeast = 256 << 10;
  return std::bit_ceil(std::max(bytes, kLeast));
}

}  // namespace

// The blocks of one size that are not lent, in the order of their last use.
struct Upload::Shelf {
  std::mutex mutex;
  std::deque<Block> blocks;
};

Upload::Shelf& Upload::shelf_for(const Gpu& gpu, std::size_t bytes) {
  static std::mutex mutex;
  // Never destroyed: other threads may still be uploading when the process exits.
  static auto* const kShelves = new std::map<std::pair<const Gpu*, std::size_t>, Shelf>;
  const std::scoped_lock lock(mutex);
  return (*kShelves)[{&gpu, block_bytes(bytes)}];
}

Upload::Upload(const Gpu& gpu, std::size_t bytes, void* stream)
    : driver_(driver()), shelf_(shelf_for(gpu, bytes)), stream_(stream) {
  const RelaxedCapture relaxed;  // another thread may be capturing a graph
  const std::scoped_lock lock(shelf_.mutex);
  const api::Result oldest =
      shelf_.blocks.empty() ? api::kNotReady : driver_.cuEventQuery(shelf_.blocks.front().last_use);
  if (oldest == api::kNotReady) {
    check(driver_.cuMemHostAlloc(&block_.host, block_bytes(bytes), 0), "cuMemHostAlloc");
    check(driver_.cuEventCreate(&block_.last_use, api::kEventWithoutTiming), "cuEventCreate");
    return;
  }
  check(oldest, "cuEventQuery");
  block_ = shelf_.blocks.front();
  shelf_.blocks.pop_front();
}

// Without its event, a block is never known to be idle.
Upload::~Upload() {
  if (driver_.cuEventRecord(block_.last_use, stream_) == api::kSuccess) {
    const std::scoped_lock lock(shelf_.mutex);
    shelf_.blocks.push_back(block_);
  }
}

void Upload::copy(void* device, std::size_t bytes) const {
  check(driver_.cuMemcpyHtoDAsync_v2(reinterpret_cast<api::DeviceAddress>(device), block_.host,
                                     bytes, stream_),
        "cuMemcpyHtoDAsync");
}

void Upload::copy_rows(void* device, std::size_t pitch, std::size_t offset, std::size_t row_bytes,
                       std::size_t rows) const {
  const api::Copy2D copy = {
      .from = {.host = static_cast<std::byte*>(block_.host) + offset, .pitch = row_bytes},
      .to = {.type = api::MemoryType::Device,
             .device = reinterpret_cast<api::DeviceAddress>(device),
             .pitch = pitch},
      .row_bytes = row_bytes,
      .rows = rows};
  check(driver_.cuMemcpy2DAsync_v2(&copy, stream_), "cuMemcpy2DAsync");
}

}  // namespace tilewise::cuda
