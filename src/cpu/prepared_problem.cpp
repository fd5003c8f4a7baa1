#include "cpu/prepared_problem.hpp"

#include "core/sparsity.hpp"
#include "cpu/threads.hpp"
#include "cpu/user_hooks.hpp"

namespace tilewise::cpu {
namespace {

using core::i64;

// The queries divide every instruction set's panel or nearly so, and the keys every tile.
constexpr int kSummaryQueries = 16;
constexpr int kSummaryKeys = 64;

void summarize_block(const core::MaskSummary& summary, i64 index) {
  const core::MaskSummary::Block block = summary.block(index);
  const core::Strided& mask = summary.mask;
  bool shows_any = false;
  bool hides_any = false;
  for (int query = 0; query < block.queries && !(shows_any && hides_any); ++query) {
    const core::u8* row = block.corner + query * mask.row_stride;
    int key = 0;
    for (; mask.column_stride == 1 && key + 8 <= block.keys; key += 8) {
      const auto word = core::load_unaligned<core::u64>(row + key);
      shows_any = shows_any || word != 0;
      hides_any = hides_any || core::has_zero_byte(word);
    }
    for (; key < block.keys; ++key) {
      (row[key * mask.column_stride] != 0 ? shows_any : hides_any) = true;
    }
  }
  summary.record(index, shows_any, hides_any);
}

}  // namespace

PreparedProblem::PreparedProblem(const core::AttentionProblem& problem, const Execution& execution)
    : problem_(problem) {
  if (auto& user = problem_.features.get<core::UserVariant>(); user.enabled()) {
    user.cpu_hooks = &compiled_hooks(problem);
  }
  if (!problem.features.get<core::Mask>().enabled() || problem.has_no_rows() ||
      problem.batch.k_rows <= kSummaryKeys) {
    return;
  }
  auto summary = core::MaskSummary::of(problem, kSummaryQueries, kSummaryKeys);
  mask_blocks_.resize(summary.bytes());
  summary.place(mask_blocks_.data());
  const int columns = summary.map.columns;
  const double bytes = static_cast<double>(summary.blocks()) * kSummaryQueries * kSummaryKeys;
  share_items(execution, useful_threads(execution, bytes), summary.blocks() / columns,
              [&](int /*worker*/, i64 row) {
                for (int column = 0; column < columns; ++column) {
                  summarize_block(summary, row * columns + column);
                }
              });
  problem_.mask_blocks = summary.map;
}

}  // namespace tilewise::cpu
