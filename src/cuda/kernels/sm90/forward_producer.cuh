// The producer warpgroup. One warp each loads K, V and Q, so that none waits behind another's
// full buffer. The warp for K also claims the work and announces it to all the others.
#pragma once

#include "cuda/kernels/sm90/forward_shared.cuh"
#include "cuda/kernels/sm90/forward_work.cuh"
#include "cuda/tile/loaders.cuh"
#include "cuda/tile/paged_keys.cuh"

namespace tilewise::kernels::sm90 {

template <ForwardConfig C, class Shared>
class ForwardProducer {
 public:
  TILEWISE_INLINE ForwardProducer(const ForwardParameters& parameters, Shared& shared)
      : parameters_(parameters), problem_(parameters.problem), shared_(shared) {}

  TILEWISE_INLINE void run(int warp) {
    if (warp == 0) {
      claim_work_and_load_keys();
    } else if (warp == 1) {
      load_values();
    } else if (warp - 2 < C.query_loaders()) {
      load_queries(C.query_loaders() > 1 ? warp - 2 : 0);
    }
  }

 private:
  using u32 = core::u32;

  TILEWISE_INLINE void claim_work_and_load_keys() {
    WorkCursor slots(shared_.work.barriers);
    tile::Cursor<C.stages> stages(shared_.k_barriers);
    for_each_forward_work<C>(parameters_, [&](const Work& work) {
      announce(shared_.work, slots, work);
      load_key_tiles(work, stages, shared_.k, parameters_.k_map, problem_.k, problem_.head_dim);
    });
    announce(shared_.work, slots, Work{});
    if constexpr (C.paged) {
      // The next kernel waits only for this one, and needs the decode kernel's results too.
      ptx::wait_for_previous_kernel();
    }
  }

  TILEWISE_INLINE void load_values() {
    if constexpr (C.kv_granule == tile::kByTma) {
      ptx::prefetch_tensor_map(&parameters_.k_map);
      ptx::prefetch_tensor_map(&parameters_.v_map);
    }
    tile::Cursor<C.stages> stages(shared_.v_barriers);
    for_each_announced(shared_.work, [&](const Work& work) {
      load_key_tiles(work, stages, shared_.v, parameters_.v_map, problem_.v, problem_.value_dim);
    });
  }

  template <class Tile>
  TILEWISE_INLINE void load_key_tiles(const Work& work, tile::Cursor<C.stages>& stages, Tile* tiles,
                                      const TensorMap& map, const core::Strided& tensor,
                                      int columns) {
    if constexpr (C.paged) {
      load_from_pages(work, stages, tiles, map, tensor, columns);
    } else {
      load_from_rows(work, stages, tiles, map, tensor, columns);
    }
  }

  template <class Tile>
  TILEWISE_INLINE void load_from_pages(const Work& work, tile::Cursor<C.stages>& stages,
                                       Tile* tiles, const TensorMap& map, const core::Strided& pool,
                                       int columns) {
    const core::Pages& pages = problem_.pages;
    const auto keys = tile::PagedKeys::of(problem_.band, work.sequence, work.batch,
                                          work.head / problem_.group_size());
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
          return keys.template row<tile::Stored<C.page_type>>(
              pool, pages.checked(keys.look_up(pages, first + row)));
        };
        stages.wait_until_empty();
        tile::gather<C.kv_granule, C.page_type>(tiles[stages.stage()], pool, columns, row_address,
                                                stages.filled());
      }
    }
  }

  template <class Tile>
  TILEWISE_INLINE void load_from_rows(const Work& work, tile::Cursor<C.stages>& stages, Tile* tiles,
                                      const TensorMap& map, const core::Strided& tensor,
                                      int columns) {
    const int batch = work.batch;
    const int head = work.head / problem_.group_size();
    const int sequence_end = work.sequence.k_start + work.sequence.keys;
    const int end = work.sequence.k_start + work.walk.tiles.end * C.tile_columns;
    int first = work.sequence.k_start + work.walk.tiles.begin * C.tile_columns;
#pragma unroll 1
    for (; first < end; first += C.tile_columns, stages.advance()) {
      const tile::RowSpan rows = {batch, head, first, min(sequence_end - first, C.tile_columns)};
      stages.wait_until_empty();
      tile::load_rows<C.kv_granule>(tiles[stages.stage()], &map, tensor, rows, columns,
                                    stages.filled());
    }
  }

  TILEWISE_INLINE void load_queries(int first_group) {
    if constexpr (C.q_granule == tile::kByTma) {
      ptx::prefetch_tensor_map(&parameters_.q_map);
    }
    u32 parity = 1;
    for_each_announced(shared_.work, [&](const Work& work) {
      if constexpr (C.q_granule == tile::kByTma && !C.q_in_registers) {
        // Q's buffer is free only just before the next Q is needed, so bring that near early.
#pragma unroll 1
        for (int group = 0; group < C.warpgroups; ++group) {
          tile::prefetch_with_tma(shared_.q[group], &parameters_.q_map, problem_.q,
                                  query_rows(work, group));
        }
      }
#pragma unroll 1
      for (int group = first_group; group < C.warpgroups; group += C.query_loaders()) {
        shared_.q_barriers[group].emptied[0].wait(parity);
        load_query_tile(work, group);
      }
      parity ^= 1;
    });
  }

  [[nodiscard]] TILEWISE_INLINE int pack() const {
    return C.packs_heads ? parameters_.schedule.pack : 1;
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
        return row < rows.count ? query_address(work, first + row) : nullptr;
      };
      tile::gather<C.q_granule, C.type>(shared_.q[group], problem_.q, problem_.head_dim,
                                        row_address, filled);
    }
  }

  [[nodiscard]] TILEWISE_INLINE const core::u16* query_address(const Work& work, u32 row) const {
    const int head = work.head + static_cast<int>(row % pack());
    const auto query = static_cast<int>(row / pack());
    if (C.takes_shares && work.first_place >= 0) {
      const core::Batch& batch = problem_.batch;
      const int member = problem_.shared_prefixes.member(work.first_place + query, batch.sequences);
      const int start = batch.packed() ? batch.q_offsets.bounded(member, 0, batch.q_rows - 1) : 0;
      return problem_.q.at<const core::u16>(member, head, start);
    }
    return problem_.q.at<const core::u16>(work.batch, head, work.sequence.q_start + query);
  }

  const ForwardParameters& parameters_;
  const core::AttentionProblem& problem_;
  Shared& shared_;
};

}  // namespace tilewise::kernels::sm90
