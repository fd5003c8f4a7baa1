#include "paged_call.hpp"

#include <algorithm>
#include <numeric>

#include "core/pages.hpp"

namespace tilewise::cpu_test {
namespace {

using std::int64_t;

void copy_row(const Tensor& from, int64_t from_batch, int64_t from_row, Tensor& to,
              int64_t to_batch, int64_t to_row) {
  for (int64_t head = 0; head < from.size(2); ++head) {
    for (int64_t column = 0; column < from.size(3); ++column) {
      to.set({to_batch, to_row, head, column}, from.get({from_batch, from_row, head, column}));
    }
  }
}

// Returns what is stored, and leaves what that stands for in `tensor`.
Tensor quantise(Tensor& tensor, const Tensor& scales) {
  Tensor stored(DType::Float8E4M3, tensor.shape());
  stored.fill([&](const Index& at) { return tensor.get(at) / scales.get({at[2]}); });
  tensor = Tensor(DType::Float64, tensor.shape()).fill([&](const Index& at) {
    return stored.get(at) * scales.get({at[2]});
  });
  return stored;
}

Tensor describe(const std::vector<std::pair<int, int>>& prefixes) {
  using Columns = core::SharedPrefixes;
  const auto count = std::ssize(prefixes);
  std::vector<int> members(count);
  std::iota(members.begin(), members.end(), 0);
  const auto leader = [&](int sequence) { return prefixes[sequence].first; };
  std::ranges::stable_sort(members, {}, leader);
  Tensor table(DType::Int32, {count, Columns::kColumns});
  for (int64_t place = 0; place < count; ++place) {
    const auto group = std::ranges::equal_range(members, leader(members[place]), {}, leader);
    const auto begin = static_cast<double>(group.begin() - members.begin());
    const bool shares = prefixes[members[place]].second > 0;
    table.set({place, Columns::kKeys}, prefixes[place].second);
    table.set({place, Columns::kMember}, members[place]);
    table.set({place, Columns::kGroupBegin}, shares ? begin : 0);
    table.set({place, Columns::kGroupEnd}, shares ? begin + static_cast<double>(group.size()) : 0);
  }
  return table;
}

}  // namespace

PagedCall::PagedCall(Call call, const Paging& paging) : dense(std::move(call)), paging(paging) {
  const std::vector<Span> spans = spans_of(dense);
  const auto count = std::ssize(spans);
  const auto prefix_of = [&](const Span& span) {
    return paging.prefixes.empty() ? std::pair(0, 0) : paging.prefixes.at(span.sequence);
  };
  for (const Span& span : spans) {
    const Span& leader = spans[prefix_of(span).first];
    for (int64_t key = 0; key < prefix_of(span).second; ++key) {
      for (Tensor* tensor : {&dense.k, &dense.v}) {
        copy_row(*tensor, leader.batch, leader.k_start + key, *tensor, span.batch,
                 span.k_start + key);
      }
    }
  }
  if (!paging.prefixes.empty()) {
    shared_prefixes = describe(paging.prefixes);
  }

  Tensor k = dense.k;
  Tensor v = dense.v;
  if (paging.float8) {
    const auto scales = [&](double first) {
      return Tensor(DType::Float32, {dense.sizes.kv_heads}).fill([=](const Index& at) {
        return first * static_cast<double>(at[0] % 5 + 1);
      });
    };
    k = quantise(dense.k, k_scale.emplace(scales(0.03)));
    v = quantise(dense.v, v_scale.emplace(scales(0.7)));
  }

  const int64_t size = paging.page_size;
  const int64_t columns = (dense.sizes.keys + paging.padding) / size + 1;
  std::vector<int> free_pages(count * columns + 1);
  std::iota(free_pages.begin(), free_pages.end(), 0);
  std::ranges::shuffle(free_pages, std::mt19937(paging.order));
  const auto pool_for = [&](const Tensor& rows) {
    return Tensor(rows.type(), {std::ssize(free_pages), size, rows.size(2), rows.size(3)},
                  dense.storage);
  };
  Tensor& k_pool = k_pages.emplace(pool_for(k));
  Tensor& v_pool = v_pages.emplace(pool_for(v));
  const DType index_type = paging.order % 2 == 0 ? DType::Int32 : DType::Int64;
  Tensor& table = block_table.emplace(index_type, Shape{count, columns}, dense.storage).fill(-1);
  Tensor& lengths = key_lengths.emplace(index_type, Shape{count});
  Tensor starts(index_type, {count});

  for (const Span& span : spans) {
    const int64_t padding = span.sequence % 2 == 0 ? paging.padding : 0;
    starts.set({span.sequence}, static_cast<double>(padding));
    lengths.set({span.sequence}, static_cast<double>(padding + span.keys));
    const auto [leader, shared] = prefix_of(span);
    const int64_t behind = span.keys - span.queries - dense.options.window_left.value_or(span.keys);
    for (int64_t key = std::max<int64_t>(behind, 0); span.queries > 0 && key < span.keys; ++key) {
      const Index entry{span.sequence, (padding + key) / size};
      if (key < shared / size * size && leader != span.sequence) {
        table.set(entry, table.get({leader, entry[1]}));
      } else if (table.get(entry) < 0) {
        table.set(entry, free_pages.back());
        free_pages.pop_back();
      }
      const auto page = static_cast<int64_t>(table.get(entry));
      copy_row(k, span.batch, span.k_start + key, k_pool, page, (padding + key) % size);
      copy_row(v, span.batch, span.k_start + key, v_pool, page, (padding + key) % size);
    }
  }
  if (paging.padding > 0) {
    key_starts = starts;
  }
}

void PagedCall::hide_at_random(int width) {
  const Sizes& sizes = dense.sizes;
  Tensor& tree =
      tree_mask.emplace(DType::Bool, Shape{sizes.batch, sizes.queries, width}, dense.storage);
  tree.fill([&](const Index& /*at*/) { return dense.random() % 3 != 0; });
  Tensor& mask =
      dense.mask.emplace(DType::Bool, Shape{sizes.batch, 1, sizes.queries, sizes.keys}).fill(1);
  for (const Span& span : spans_of(dense)) {
    const int64_t first = span.keys - span.queries;
    for (int64_t row = span.q_start; row < span.q_start + span.queries; ++row) {
      for (int64_t key = std::max<int64_t>(first, 0); key < std::min(first + width, span.keys);
           ++key) {
        mask.set({span.batch, 0, row, span.k_start + key},
                 tree.get({span.batch, row, key - first}));
      }
    }
  }
}

Output PagedCall::run(const Execution& execution) const {
  Output output = dense.blank_output();
  const AttentionTensors views = dense.tensors(output);
  const auto view = [](const std::optional<Tensor>& tensor) {
    return tensor ? std::optional(tensor->view()) : std::nullopt;
  };
  const PagedAttentionTensors tensors{
      .q = views.q,
      .k_pages = k_pages.value().view(),
      .v_pages = v_pages.value().view(),
      .out = views.out,
      .lse = views.lse,
      .block_table = view(block_table),
      .key_lengths = view(key_lengths),
      .key_starts = view(key_starts),
      .q_offsets = views.q_offsets,
      .k_scale = view(k_scale),
      .v_scale = view(v_scale),
      .alibi_slopes = views.alibi_slopes,
      .sinks = views.sinks,
      .tree_mask = tree_mask && dense.q_offsets ? tree_mask->view_without_batch() : view(tree_mask),
      .shared_prefixes = view(shared_prefixes)};
  const AttentionOptions& options = dense.options;
  PagedAttentionPlan(tensors, {.scale = options.scale,
                               .causal = options.causal,
                               .window_left = options.window_left,
                               .window_right = options.window_right,
                               .softcap = options.softcap,
                               .batch_invariant = paging.batch_invariant})
      .run(tensors, execution);
  return output;
}

}  // namespace tilewise::cpu_test
