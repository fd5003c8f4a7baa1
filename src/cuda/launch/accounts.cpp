#include "cuda/accounts.hpp"

#include <algorithm>

#include "cuda/launch/devices.hpp"
#include "cuda/launch/programs.hpp"
#include "cuda/launch/quantize.hpp"

namespace tilewise::cuda {
namespace {

using core::ceil_div;
using core::i64;
using kernels::Side;
using Problem = core::AttentionProblem;
using Accounts = std::vector<KernelAccount>;

constexpr int kMostMapRows = 64;
constexpr double kFloatBytes = sizeof(float);

// The bytes of a call's tensors.
struct Sizes {
  double queries;  // of all sequences and heads
  double keys;     // of all sequences and KV heads
  double q_row, k_row, v_row, out_row;

  explicit Sizes(const Problem& problem)
      : queries(1.0 * problem.batch.sequences * problem.heads * problem.batch.q_rows),
        keys(1.0 * problem.batch.sequences * problem.kv_heads * problem.batch.k_rows),
        q_row(1.0 * problem.head_dim * core::size_of(problem.q.type)),
        k_row(1.0 * problem.head_dim * core::size_of(problem.k.type)),
        v_row(1.0 * problem.value_dim * core::size_of(problem.v.type)),
        out_row(1.0 * problem.value_dim * core::size_of(problem.out.type)) {}
};

// A kernel's walks. All heads and sequences have the same, so those of one stand for all.
struct Walks {
  TileAccount tiles;
  double streamed_columns = 0;  // as often as they are loaded
  double reached_share = 0;     // of the columns, how many are loaded at all
  double scores = 0;            // that exist, in the visited tiles

  Walks(const Problem& problem, Side side, const kernels::Schedule& schedule, int tile_rows,
        int tile_columns)
      : tiles{tile_rows, tile_columns, side == Side::Keys, schedule.pack} {
    const core::Batch& batch = problem.batch;
    const int columns = tiles.rows_are_keys ? batch.q_rows : batch.k_rows;
    const int rows = tiles.rows_are_keys ? batch.k_rows : batch.q_rows * schedule.pack;
    kernels::Work work;
    work.sequence = {0, batch.q_rows, 0, batch.k_rows};
    tiles.down = ceil_div(rows, tile_rows);
    tiles.rows_left_out = schedule.rows_left_out(rows, tile_rows);
    tiles.across = ceil_div(columns, tile_columns);
    tiles.map_step = ceil_div(tiles.down, kMostMapRows);

    const i64 strips = i64{batch.sequences} * (problem.heads / schedule.pack);
    core::Range reached = {columns, 0};
    for (int tile = 0; tile < tiles.down; ++tile) {
      work.first_row = tile * tile_rows;
      work.rows = rows;
      schedule.shorten_first_tile(work, tile_rows);
      const core::TileWalk walk =
          tiles.rows_are_keys
              ? schedule.walk<Side::Keys>(problem.band, work, tile_rows, tile_columns)
              : schedule.walk<Side::Queries>(problem.band, work, tile_rows, tile_columns);
      const core::Range full = walk.within(walk.full).tiles;
      tiles.full += strips * full.size();
      tiles.masked += strips * (walk.tiles.size() - full.size());
      tiles.skipped += strips * (tiles.across - walk.tiles.size());
      draw(tile, {walk.tiles, full});
      if (walk.tiles.size() > 0) {
        const core::Range span = {walk.tiles.begin * tile_columns,
                                  std::min(walk.tiles.end * tile_columns, columns)};
        const double streamed = static_cast<double>(strips) * span.size();
        streamed_columns += streamed;
        scores += streamed * std::min(tile_rows, work.rows - work.first_row);
        reached = {std::min(reached.begin, span.begin), std::max(reached.end, span.end)};
      }
    }
    reached_share = 1.0 * reached.size() / columns;
  }

  // A line of the map visits what any of its tiles of rows does, and is full where all are.
  void draw(int tile, const core::TileWalk& walk) {
    if (tile % tiles.map_step == 0) {
      tiles.map.push_back(walk);
      return;
    }
    core::TileWalk& line = tiles.map.back();
    line.full = {std::max(line.full.begin, walk.full.begin),
                 std::min(line.full.end, walk.full.end)};
    if (walk.tiles.size() > 0) {
      line.tiles = {line.tiles.size() > 0 ? line.tiles.begin : walk.tiles.begin, walk.tiles.end};
    }
  }

  // `depth` sums the inner or outer dimensions of the products that a tile takes part in.
  [[nodiscard]] double flops(int depth) const {
    return 2.0 * static_cast<double>(tiles.full + tiles.masked) * tiles.rows * tiles.columns *
           depth;
  }
};

void add_bytes(KernelAccount& account, double requested, double distinct) {
  account.requested_bytes += requested;
  account.distinct_bytes += distinct;
}

// For a kernel that touches each byte once.
KernelAccount streaming(const Entry& entry, const std::string& job, double bytes) {
  return {entry.name, job, bytes, bytes};
}

double copies_of(const core::Strided& operand, const Problem& problem) {
  return (operand.batch_stride == 0 ? 1.0 * problem.batch.sequences : 1.0) *
         (operand.head_stride == 0 ? problem.heads : 1);
}

void add_operands(KernelAccount& account, const Problem& problem, const Walks& walks) {
  problem.features.for_each_enabled([&]<class Part>(const Part& part) {
    if constexpr (core::HasOperand<Part>) {
      const double bytes = walks.scores * core::size_of(part.operand.type);
      add_bytes(account, bytes, bytes / copies_of(part.operand, problem));
    }
  });
}

void add_listing(Accounts& accounts, const Problem& problem, const std::vector<Side>& sides) {
  if (!summarizes_mask(problem)) {
    return;
  }
  const double scores = Sizes(problem).queries * problem.batch.k_rows;
  accounts.push_back(
      streaming(summarize_mask_entry(), "finds the mask's empty and full tiles",
                scores / copies_of(problem.features.get<core::Mask>().operand, problem)));
  for (const Side side : sides) {
    accounts.push_back(streaming(list_tiles_entry(side), "lists the tiles to visit", 0));
    accounts.push_back(streaming(order_items_entry(), "puts the longest lists first", 0));
  }
}

double sums_row_bytes(const Problem& problem) {
  return core::round_up(problem.head_dim, 8) * kFloatBytes;
}

double state_row_bytes(const Problem& problem) {
  const core::i64 words = problem.has_guard_bits
                              ? core::state_words(problem.out.type, problem.value_dim)
                              : core::kStatisticsWords;
  return problem.state.data != nullptr ? static_cast<double>(words) * kFloatBytes : 0;
}

double partial_row_bytes(const Problem& problem) { return (problem.value_dim + 2) * kFloatBytes; }

// How a forward kernel cuts rows' keys into parts that are joined later.
struct Cuts {
  int most_parts = 1;
  double partial_rows = 0;
  double whole_rows = 0;
};

// Fills in all but the kernel's name and its launch.
KernelAccount attending(const Problem& problem, const Walks& walks, int depth, const Cuts& cuts,
                        bool loads_values) {
  const Sizes sizes(problem);
  KernelAccount account = {.name = {},
                           .job = "attends",
                           .flops = walks.flops(depth),
                           .key_parts = cuts.most_parts,
                           .tiles = walks.tiles};
  const double loaded_row = sizes.k_row + (loads_values ? sizes.v_row : 0);
  const double kv_row = sizes.k_row + (problem.values_lie_in_keys() ? 0 : sizes.v_row);
  const double results = cuts.whole_rows * (sizes.out_row + state_row_bytes(problem)) +
                         cuts.partial_rows * partial_row_bytes(problem);
  add_bytes(account, (cuts.whole_rows + cuts.partial_rows) * sizes.q_row,
            sizes.queries * sizes.q_row);
  add_bytes(account, walks.streamed_columns * loaded_row,
            walks.reached_share * sizes.keys * kv_row);
  add_bytes(account, results, results);
  add_operands(account, problem, walks);
  return account;
}

template <class Kernel>
KernelAccount launched(KernelAccount account, const Kernel& kernel, unsigned blocks) {
  const Entry entry = entry_of(kernel);
  account.name = entry.name;
  account.blocks = blocks;
  account.threads = entry.threads;
  account.shared_bytes = kernel.shared_bytes();
  return account;
}

KernelAccount attending(const Problem& problem, const ForwardChoice& choice, int tile_rows,
                        const Cuts& cuts) {
  const kernels::ForwardShape& shape = choice.kernel.shape();
  const kernels::Schedule& schedule = choice.grid.schedule;
  Walks walks(problem, Side::Queries, {.pack = schedule.pack, .unit_rows = schedule.unit_rows},
              tile_rows, shape.tile_columns);
  walks.tiles.rows = choice.kernel.tile_rows();
  // Warps that share the columns of a wide V each compute all the scores.
  const int scorers = choice.kernel.visit([](const auto& kernel) {
    if constexpr (requires { kernel.config.parts; }) {
      return kernel.config.parts;
    } else {
      return 1;
    }
  });
  const int depth = scorers * shape.head_dim + shape.value_dim;
  return launched(attending(problem, walks, depth, cuts, true), choice.kernel, choice.grid.blocks);
}

KernelAccount joining(const Entry& entry, const Problem& problem, const Cuts& cuts) {
  const Sizes sizes(problem);
  return streaming(entry, "joins the parts of rows",
                   cuts.partial_rows * partial_row_bytes(problem) +
                       (sizes.queries - cuts.whole_rows) * sizes.out_row);
}

Cuts cuts_of(const kernels::ShareSchedule& schedule, const kernels::Routes& routes,
             const Problem& problem, int step_keys) {
  const int sequences = problem.batch.sequences;
  const kernels::Job job = schedule.job(problem, routes, 0, step_keys);
  Cuts cuts;
  for (int team = 0; team < schedule.teams; ++team) {
    const kernels::Share share = schedule.share(team, job.cost() * sequences);
    const i64 end = std::min(share.end, job.cost() * sequences);
    for (i64 start = share.begin - share.begin % job.cost(); start < end; start += job.cost()) {
      schedule.for_each_part(job, start, team, share, sequences, [&](const kernels::Part& part) {
        const int queries = std::min(schedule.tile_queries,
                                     job.sequence.queries - part.row_tile * schedule.tile_queries);
        (part.slot == kernels::Part::kFinal ? cuts.whole_rows : cuts.partial_rows) +=
            1.0 * queries * problem.heads;
        cuts.most_parts = std::max(cuts.most_parts, part.all.count);
      });
    }
  }
  return cuts;
}

std::string gradients_of(const kernels::BackwardShape& shape) {
  const char* of_rows = shape.key_major ? " dK" : " dQ";
  return std::string("computes") + (shape.adds_dq ? " dQ" : "") +
         (shape.writes_rows ? of_rows : "") + (shape.writes_dv ? " dV" : "");
}

KernelAccount differentiating(const Problem& problem, const BackwardPass& pass, int shares) {
  const kernels::BackwardShape& shape = pass.kernel.shape();
  const Sizes sizes(problem);
  const Walks walks(problem, shape.side(), {}, pass.kernel.tile_rows(), shape.tile_columns);
  KernelAccount account = {.name = {},
                           .job = gradients_of(shape),
                           .flops = walks.flops(shape.depth()),
                           .tiles = walks.tiles};

  const double arrays = int{kernels::kQueryArrays} * kFloatBytes;
  const double written = shape.writes_shares ? shape.summed_columns() * kFloatBytes
                                             : (shape.writes_rows ? sizes.k_row : 0) +
                                                   (shape.writes_dv ? sizes.v_row : 0);
  const double loaded =
      sizes.k_row + (shape.differentiates ? sizes.v_row : 0) + (shape.key_major ? 0 : arrays);
  const double column = sizes.k_row + sizes.v_row + (shape.key_major ? arrays : 0);
  const double rows = shape.key_major ? sizes.keys : sizes.queries;
  const int parts = shape.key_major ? shares : 1;
  const double reached = walks.reached_share * (shape.key_major ? sizes.queries : sizes.keys);
  const double sums = shape.adds_dq ? shape.head_dim * kFloatBytes : 0;
  // L2 does the additions to dQ's sums. It reads them only if another kernel has zeroed them, and
  // writes them only if another is to round them.
  const bool finishes = finishes_dq(pass.kernel);
  const double dq = finishes ? sizes.q_row : 0;
  const double moved_sums = (is_ordered(pass.kernel) ? 0 : sums) + (finishes ? 0 : sums);
  // Twins each load all the columns, and each other's K.
  const int blocks = blocks_per_item(pass.kernel);
  add_bytes(account, rows * parts * (loaded + (blocks - 1) * sizes.k_row + written),
            rows * (loaded + parts * written));
  add_bytes(account, walks.streamed_columns * (blocks * column + sums) + reached * dq,
            reached * (column + moved_sums + dq));
  add_operands(account, problem, walks);
  return launched(std::move(account), pass.kernel, pass.grid.blocks);
}

KernelAccount finishing(const Problem& problem, const BackwardChoice& choice) {
  const Sizes sizes(problem);
  KernelAccount account = streaming(finish_entry(problem.q.type, choice.stores_vectors), "", 0);
  const auto add_job = [&](const std::string& job, double bytes) {
    account.job += (account.job.empty() ? "" : ", and ") + job;
    add_bytes(account, bytes, bytes);
  };
  if (choice.leaves_sums()) {
    add_job("rounds dQ's FP32 sums", sizes.queries * (sums_row_bytes(problem) + sizes.q_row));
  }
  if (const int count = choice.cuts.shares(); count > 1) {
    const double shares = count * (problem.head_dim + problem.value_dim) * kFloatBytes;
    add_job("adds up " + std::to_string(count) + " shares of dK and dV",
            sizes.keys * (shares + sizes.k_row + sizes.v_row));
  }
  return account;
}

}  // namespace

Accounts account_for(const Problem& given, const Hardware& hardware) {
  hardware.check_products(given);
  Accounts accounts;
  Problem problem = given;
  if (given.quantizes) {
    const Quantization quantization(given);
    problem = quantized(quantization.parameters(given));
    const auto inputs = [](const Sizes& sizes) {
      return sizes.queries * sizes.q_row + sizes.keys * (sizes.k_row + sizes.v_row);
    };
    accounts.push_back(streaming(quantize_entry(quantization.config()), "converts Q, K, V to FP8",
                                 inputs(Sizes(given)) + inputs(Sizes(problem))));
  }
  const ForwardChoice choice =
      choose_forward(problem, hardware, problem::Overrides::from_environment());
  add_listing(accounts, problem, {Side::Queries});
  const int splits = choice.grid.schedule.splits;
  const double rows = Sizes(problem).queries;
  const Cuts cuts = splits > 1 ? Cuts{splits, rows * splits, 0} : Cuts{1, 0, rows};
  accounts.push_back(attending(problem, choice, choice.kernel.tile_rows(), cuts));
  if (splits > 1) {
    accounts.push_back(joining(combine_entry(choice.kernel), problem, cuts));
  }
  return accounts;
}

Accounts account_for(const core::BackwardProblem& problem, const Hardware& hardware) {
  const Problem& forward = problem.forward;
  const BackwardChoice choice =
      choose_backward(problem, hardware, problem::Overrides::from_environment());
  const Sizes sizes(forward);
  const double sums = choice.dq_slices > 0 ? sums_row_bytes(forward) : 0;
  const double statistics = state_row_bytes(forward) + int{kernels::kQueryArrays} * kFloatBytes;

  Accounts accounts;
  std::vector<Side> sides;
  sides.reserve(choice.passes.size());
  for (const BackwardPass& pass : choice.passes) {
    sides.push_back(pass.kernel.shape().side());
  }
  add_listing(accounts, forward, sides);
  const std::string where = !choice.is_relayed() ? ""
                                                 : ", mostly beside the next kernel, on " +
                                                       std::to_string(choice.relay.spare_blocks) +
                                                       " multiprocessors";
  accounts.push_back(streaming(
      prepare_queries_entry(forward, choice), "sums each row of dO * O" + where,
      sizes.queries * (2 * sizes.out_row + statistics + (choice.adds_in_order() ? 0 : sums))));
  for (const BackwardPass& pass : choice.passes) {
    accounts.push_back(differentiating(forward, pass, choice.cuts.shares()));
  }
  if (choice.needs_finishing()) {
    accounts.push_back(finishing(forward, choice));
  }
  return accounts;
}

Accounts account_for_pages(Problem problem, int keys, const Hardware& hardware) {
  const PagedChoice choice =
      choose_paged(problem, hardware, problem::Overrides::from_environment());
  // The planner sees only the table's size; the kernels read the lengths.
  problem.batch.k_rows = keys;
  problem.batch.key_lengths = {};

  Accounts accounts;
  Cuts cuts = {1, 0, Sizes(problem).queries};
  const int group = problem.group_size();
  if (const auto& decode = choice.decode) {
    const kernels::DecodeConfig& config = decode->config;
    cuts = cuts_of(choice.decode_shares, choice.routes, problem, config.tile_columns);
    const Walks walks(problem, Side::Queries, {.pack = group}, tile::kWarpRows,
                      config.tile_columns);
    const int depth = config.crew() * (config.head_dim + config.value_dim);
    accounts.push_back(launched(attending(problem, walks, depth, cuts, !config.is_latent), *decode,
                                choice.decode_blocks));
  } else if (const auto& forward = choice.forward) {
    int tile_rows = forward->kernel.tile_rows();
    if (const kernels::ShareSchedule& shares = choice.forward_shares; shares.teams > 0) {
      cuts = cuts_of(shares, choice.routes, problem, forward->kernel.shape().tile_columns);
      tile_rows = shares.tile_queries * group;
    }
    accounts.push_back(attending(problem, *forward, tile_rows, cuts));
  }
  if (choice.partials.slots > 0) {
    accounts.push_back(joining(join_entry(problem), problem, cuts));
  }
  return accounts;
}

Hardware hardware_for(std::string_view architecture) {
  return architecture.empty()
             ? hardware_of(supported_gpu(0))
             : Hardware::named(architecture).as_forced(problem::Overrides::from_environment());
}

}  // namespace tilewise::cuda
