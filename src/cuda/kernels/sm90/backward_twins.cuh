// What two paired blocks with neighbouring keys do together to add up dQ. For one block's 64 keys,
// the additions would outrun L2. So they take the steps in turn: one sends its dS to the other,
// where a third warpgroup works out dQ for the keys of both.
#pragma once

#include "cuda/kernels/sm90/backward_shared.cuh"
#include "cuda/ptx/twin.cuh"

namespace tilewise::kernels::sm90 {

// The block's three tiles of dS. Its first tile of K is its own, and its second the twin's.
enum TwinTile : core::u8 { kOwnGradients, kReceivedGradients, kSentGradients };

// For the warpgroup that works out dS.
template <class Shared>
class TwinSender {
 public:
  template <class Rounded>
  TILEWISE_INLINE void hand_over(Shared shared, const Rounded& gradients, int warp) {
    TwinBooks& books = shared.books().twins;
    const bool keeps = static_cast<int>(steps_ % 2) == ptx::twin_rank();
    auto& staged = shared.gradients()[keeps ? kOwnGradients : kSentGradients];
    books.taken[steps_ % 2].wait(~steps_ / 2 % 2);
    gradients.store(staged);
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      const int own = warp % 4 * tile::kWarpPanelBytes;
      if (keeps) {
        books.gathered.arrive_expecting(tile::kWarpPanelBytes);
      } else {
        ptx::copy_to_twin(shared.gradients()[kReceivedGradients].bytes + own, staged.bytes + own,
                          tile::kWarpPanelBytes, books.gathered);
      }
    }
    __syncwarp();
    ++steps_;
  }

 private:
  core::u32 steps_ = 0;
};

// The third warpgroup.
template <BackwardConfig C, class Shared>
class TwinAdder {
 public:
  TILEWISE_INLINE TwinAdder(const BackwardParameters& parameters, Shared shared, int warp)
      : parameters_(parameters), shared_(shared), warp_(warp % 4), keys_(shared.books().rows) {}

  TILEWISE_INLINE void run() {
    const QueryTiles& tiles = parameters_.tiles;
    for_each_announced(shared_.books().work, [&](const Work& announced) {
      const Work work = {.walk = uniform_walk(announced)};
      const core::u32 first =
          tiles.first_of(parameters_.problem.forward, announced, announced.head);
      keys_.wait_until_filled();
      for_each_step<C>(parameters_, work, [&](int member, int step) {
        if (static_cast<int>(steps_ % 2) == ptx::twin_rank()) {
          shared_.books().twins.gathered.wait(steps_ / 2 % 2);
          add_tile(tiles.slice_of(first + member * tiles.per_strip + step, warp_));
        }
        ++steps_;
      });
      keys_.release();
    });
    ptx::wait_for_bulk_reads();
  }

 private:
  static constexpr int kPanels = core::ceil_div(C.head_dim, tile::kPanelColumns);

  // A panel at a time, to leave the registers to the others.
  TILEWISE_INLINE void add_tile(float* slice) {
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel, slice += 4 * QueryTiles::kSliceFloats) {
      tile::Accumulator<tile::kPanelColumns> dq;
      tile::start_product_of_panels<2>(dq, shared_.gradients(), 0, shared_.rows(keys_.stage()),
                                       panel);
      tile::await<0>(dq);
      if (panel == kPanels - 1 && ptx::elect_one()) {
        ptx::Barrier& taken = shared_.books().twins.taken[ptx::twin_rank()];
        taken.arrive();
        ptx::arrive_in_twin(taken);
      }
      __syncwarp();
      ptx::wait_for_bulk_reads();
      __syncwarp();
      dq.store(shared_.dq_slice(warp_));
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::elect_one()) {
        const int columns = min(C.head_dim - panel * tile::kPanelColumns, tile::kPanelColumns);
        ptx::bulk_add(slice, ptx::shared_address(shared_.dq_slice(warp_)),
                      tile::kWarpRows * columns * sizeof(float));
        ptx::commit_bulk_group();
      }
      __syncwarp();
    }
  }

  const BackwardParameters& parameters_;
  const Shared shared_;
  const int warp_;
  tile::Cursor<C.row_stages> keys_;
  core::u32 steps_ = 0;
};

// Like `for_each_claimed`. The first twin claims for both.
template <class Handler>
TILEWISE_INLINE void for_each_claimed_by_twins(core::u32 items, core::u32* claimed,
                                               TwinBooks& books, const Handler& handle) {
  tile::Cursor<1> claims(books.claims);
  for (core::u32 item = blockIdx.x / 2; item < items; item += gridDim.x / 2, claims.advance()) {
    handle(item);
    if (claimed != nullptr && ptx::twin_rank() == 0) {
      item = claim_item(claimed);
      claims.wait_until_empty();
      if (ptx::elect_one()) {
        ptx::store_in_twin(books.claim, item, claims.filled());
      }
    } else if (claimed != nullptr) {
      if (ptx::elect_one()) {
        claims.filled().arrive_expecting(sizeof(item));
      }
      claims.wait_until_filled();
      item = ptx::uniform(static_cast<int>(books.claim));
      if (ptx::elect_one()) {
        ptx::arrive_in_twin(books.claims.emptied[0]);
      }
    }
    __syncwarp();
  }
}

}  // namespace tilewise::kernels::sm90
