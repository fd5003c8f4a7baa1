// The producer warpgroup. One warp each loads K, V and Q, so that none waits behind another's
// full buffer. The warp for K also claims the work and announces it to all the others. With FP8,
// the warps also transpose V.
#pragma once

#include "cuda/kernels/forward_work.cuh"
#include "cuda/kernels/sm90/float8_values.cuh"
#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/tile/loaders.cuh"
#include "cuda/tile/paged_keys.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Shared>
class ForwardProducer {
 public:
  TILEWISE_INLINE ForwardProducer(const ForwardParameters& parameters, Shared& shared, int warp)
      : parameters_(parameters),
        problem_(parameters.problem),
        shared_(shared),
        warp_(warp),
        transposer_(shared, warp) {}

  TILEWISE_INLINE void run() {
    if (warp_ == 0) {
      claim_work_and_load_keys();
    } else if (warp_ == 1) {
      load_values();
    } else if (C.is_float8() || warp_ - 2 < C.query_loaders()) {
      load_queries();
    }
  }

 private:
  using u32 = core::u32;

  TILEWISE_INLINE static void wait_for_inputs() {
    if constexpr (C.may_start_early()) {
      ptx::wait_for_previous_kernel();
    }
  }

  TILEWISE_INLINE void claim_work_and_load_keys() {
    WorkCursor slots(shared_.work.barriers);
    tile::Cursor<C.stages> stages(shared_.k_barriers);
    for_each_forward_work<C, true>(parameters_, [&](const Work& work) {
      announce(shared_.work, slots, work);
      load_key_tiles(work, stages, shared_.k, parameters_.k_map, problem_.k, problem_.head_dim,
                     [&] { transposer_.help_with_next_tile(); });
    });
    announce(shared_.work, slots, Work{});
    if constexpr (C.paged) {
      // The next kernel waits only for this one, and needs the decode kernel's results too.
      ptx::wait_for_previous_kernel();
    }
  }

  TILEWISE_INLINE void load_values() {
    tile::Cursor<C.stages> stages(shared_.v_barriers);
    for_each_announced(shared_.work, [&](const Work& work) {
      // A tile is transposed while the next one arrives.
      bool has_loaded = false;
      load_key_tiles(work, stages, shared_.v, parameters_.v_map, problem_.v, problem_.value_dim,
                     [&] {
                       if (has_loaded) {
                         transposer_.help_with_next_tile();
                       }
                       has_loaded = true;
                     });
      if (has_loaded) {
        transposer_.help_with_next_tile();
      }
    });
  }

  template <class Tile, class AfterEach>
  TILEWISE_INLINE void load_key_tiles(const Work& work, tile::Cursor<C.stages>& stages, Tile* tiles,
                                      const TensorMap& map, const core::Strided& tensor,
                                      int columns, const AfterEach& after_each) {
    if constexpr (C.paged) {
      load_from_pages(work, stages, tiles, map, tensor, columns, after_each);
    } else {
      load_from_rows(work, stages, tiles, map, tensor, columns, after_each);
    }
  }

  template <class Tile, class AfterEach>
  TILEWISE_INLINE void load_from_pages(const Work& work, tile::Cursor<C.stages>& stages,
                                       Tile* tiles, const TensorMap& map, const core::Strided& pool,
                                       int columns, const AfterEach& after_each) {
    const core::Pages& pages = problem_.pages;
    const auto keys = tile::PagedKeys::of(problem_.band, work.sequence, work.batch,
                                          parameters_.schedule.kv_head_of(work));
    const int end = work.walk.tiles.end * C.tile_columns;
#pragma unroll 1
    for (int first = work.walk.tiles.begin * C.tile_columns; first < end;
         first += C.tile_columns, stages.advance()) {
      if constexpr (C.kv_granule == tile::kByTma) {
        const int key = first + ptx::lane() % (C.tile_columns / C.piece_rows) * C.piece_rows;
        const core::Slot slot = pages.checked(keys.look_up(pages, key, C.piece_rows));
        stages.wait_until_empty();
        tile::load_pieces_with_tma<C.piece_rows>(tiles[stages.stage()], &map, pool, keys.head, slot,
                                                 keys.seen.end - key, stages.filled());
      } else {
        const auto row_address = [&](int row) {
          return keys.template row<tile::Stored<C.kv_type>>(
              pool, pages.checked(keys.look_up(pages, first + row)));
        };
        stages.wait_until_empty();
        tile::gather<C.kv_granule, C.kv_type>(tiles[stages.stage()], pool, columns, row_address,
                                              stages.filled());
      }
      after_each();
    }
  }

  template <class Tile, class AfterEach>
  TILEWISE_INLINE void load_from_rows(const Work& work, tile::Cursor<C.stages>& stages, Tile* tiles,
                                      const TensorMap& map, const core::Strided& tensor,
                                      int columns, const AfterEach& after_each) {
    const int batch = work.batch;
    const int head = parameters_.schedule.kv_head_of(work);
    const int sequence_end = work.sequence.k_start + work.sequence.keys;
    const int k_start = work.sequence.k_start;
    const int end = work.walk.tiles.end;
    wait_for_inputs();
#pragma unroll 1
    for (int step = work.walk.tiles.begin; step < end; ++step, stages.advance()) {
      const int first = k_start + Visit<C.listed>(parameters_.lists, step).tile() * C.tile_columns;
      const tile::RowSpan rows = {batch, head, first, min(sequence_end - first, C.tile_columns)};
      stages.wait_until_empty();
      tile::load_rows<C.kv_granule>(tiles[stages.stage()], &map, tensor, rows, columns,
                                    stages.filled());
      after_each();
    }
  }

  TILEWISE_INLINE void load_queries() {
    u32 parity = 1;
    for_each_announced(shared_.work, [&](const Work& work) {
      if (!C.is_float8() || warp_ == 2) {
        load_query_tiles(work, C.query_loaders() > 1 ? warp_ - 2 : 0, parity);
      }
      parity ^= 1;
      if constexpr (C.is_float8()) {
#pragma unroll 1
        for (int tiles = work.walk.tiles.size(); tiles > 0; --tiles) {
          transposer_.take_next_tile();
        }
      }
    });
  }

  TILEWISE_INLINE void load_query_tiles(const Work& work, int first_group, u32 parity) {
    if constexpr (C.q_granule == tile::kByTma && !C.q_in_registers) {
      // Q's buffer is free only just before the next Q is needed, so bring that near early.
#pragma unroll 1
      for (int group = 0; group < C.warpgroups; ++group) {
        tile::prefetch_with_tma(shared_.q[group], &parameters_.q_map, problem_.q,
                                query_rows(work, group));
      }
    }
    wait_for_inputs();
#pragma unroll 1
    for (int group = first_group; group < C.warpgroups; group += C.query_loaders()) {
      shared_.q_barriers[group].emptied[0].wait(parity);
      load_query_tile(work, group);
    }
  }

  // With packed heads, only the count of these is meaningful.
  [[nodiscard]] TILEWISE_INLINE tile::RowSpan query_rows(const Work& work, int group) const {
    const int first = min(work.first_row + group * tile::kWarpgroupRows, work.rows);
    return {work.batch, work.head, work.sequence.q_start + first,
            min(work.rows - first, tile::kWarpgroupRows)};
  }

  TILEWISE_INLINE void load_query_tile(const Work& work, int group) {
    ptx::Barrier& filled = shared_.q_barriers[group].filled[0];
    const tile::RowSpan rows = query_rows(work, group);
    if constexpr (C.q_granule == tile::kByTma) {
      static_assert(!C.packs_heads);
      tile::load_with_tma(shared_.q[group], &parameters_.q_map, problem_.q, rows, filled);
    } else {
      const u32 first = rows.first - work.sequence.q_start;
      const auto row_address = [&](int row) {
        return row < rows.count ? query_address<C>(parameters_, work, first + row) : nullptr;
      };
      tile::gather<C.q_granule, C.type>(shared_.q[group], problem_.q, problem_.head_dim,
                                        row_address, filled);
    }
  }

  const ForwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  Shared& shared_;
  const int warp_;
  ValueTransposer<C, Shared> transposer_;
};

}  // namespace tilewise::kernels::sm90
