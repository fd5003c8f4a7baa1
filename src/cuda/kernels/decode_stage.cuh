// One warp's columns of one step's keys and values, in shared memory.
#pragma once

#include "cuda/kernels/decode_config.hpp"
#include "cuda/tile/cache_tile.cuh"
#include "cuda/tile/gather.cuh"
#include "cuda/tile/paged_keys.cuh"

namespace tilewise::kernels {

// `member` is the warp's place in its crew.
template <DecodeConfig C>
class DecodeStage {
 public:
  using Keys = tile::CacheTile<C.page_type, C.tile_columns, C.head_dim>;
  using Values =
      tile::CacheTile<C.page_type, C.tile_columns, C.is_latent ? C.head_dim : C.value_dim>;

  TILEWISE_INLINE Keys& keys() { return *reinterpret_cast<Keys*>(bytes_); }
  TILEWISE_INLINE Values& values() {
    return *reinterpret_cast<Values*>(bytes_ + (C.is_latent ? 0 : sizeof(Keys)));
  }

  // The column of K that a column of the warp's tile holds.
  TILEWISE_INLINE static int key_column(int member, int column) {
    return column < kLeading ? member * kLeading + column
                             : C.crew() * kLeading + member * kTrailing + column - kLeading;
  }

  // A lone warp copies all the keys of a step. A crew's warps share them, so that each copies whole
  // cache lines into the stages of all.
  static constexpr int kCopiedKeys = C.tile_columns / C.crew();

  // Lane r has the slot of the warp's key r.
  TILEWISE_INLINE void start_loading(const core::AttentionProblem& problem,
                                     const tile::PagedKeys& paged, const core::Slot& slot,
                                     int member) {
    copy<C.head_dim>(problem.k, problem.head_dim, paged, slot, member, [&](int key, u32 byte) {
      if (kTrailing == 0 || byte < C.crew() * kLeadingBytes) {
        return of_member<kLeadingBytes>(member, byte).keys().at(key, within<kLeadingBytes>(byte));
      }
      constexpr u32 kBytes = core::greater(kTrailing, 1) * kSize;
      byte -= C.crew() * kLeadingBytes;
      return of_member<kBytes>(member, byte).keys().at(key, kLeadingBytes + byte % kBytes);
    });
    if constexpr (!C.is_latent) {
      constexpr u32 kBytes = C.value_dim * kSize;
      copy<C.value_dim>(problem.v, problem.value_dim, paged, slot, member, [&](int key, u32 byte) {
        return of_member<kBytes>(member, byte).values().at(key, within<kBytes>(byte));
      });
    }
  }

 private:
  using u32 = core::u32;

  template <int kColumns, class Place>
  TILEWISE_INLINE static void copy(const core::Strided& pool, int columns,
                                   const tile::PagedKeys& paged, const core::Slot& slot, int member,
                                   const Place& place) {
    tile::start_copying_rows<C.granule, kCopiedKeys, C.crew() * kColumns * kSize, C.page_type>(
        pool, paged.row<tile::Stored<C.page_type>>(pool, slot), columns,
        [&](int key, int byte) { return place(member * kCopiedKeys + key, byte); });
  }

  // The same stage of the warp that gets this byte, where each gets kBytes.
  template <u32 kBytes>
  TILEWISE_INLINE DecodeStage& of_member(int own, u32 byte) {
    return C.is_crew ? this[(static_cast<int>(byte / kBytes) - own) * C.stages] : *this;
  }

  template <u32 kBytes>
  TILEWISE_INLINE static u32 within(u32 byte) {
    return C.is_crew ? byte % kBytes : byte;
  }

  static constexpr int kSize = core::size_of(C.page_type);
  // A latent key's columns past its value's are dealt out after those.
  static constexpr int kLeading = C.is_latent ? C.value_dim : C.head_dim;
  static constexpr int kTrailing = C.head_dim - kLeading;
  static constexpr u32 kLeadingBytes = kLeading * kSize;

  alignas(1024) core::u8 bytes_[C.stage_bytes()];
};

}  // namespace tilewise::kernels
