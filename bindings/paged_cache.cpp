#include <bit>
#include <utility>
#include <vector>

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "array_library.hpp"
#include "module.hpp"
#include "options.hpp"
#include "running.hpp"

namespace tilewise::bindings {
namespace {

// The fields of tilewise._call.CacheOptions.
enum CacheField : std::size_t {
  kLayers,
  kKvHeads,
  kHeadDim,
  kValueDim,
  kPageSize,
  kSample,
  kWindow,
  kKScale,
  kVScale,
  kBatchInvariant,
  kLatent
};

// The fields of tilewise._call.StepInputs.
enum StepField : std::size_t {
  kQ,
  kK,
  kV,
  kRotaryCos,
  kRotarySin,
  kPositions,
  kAlibiSlopes,
  kSinks,
  kTreeMask,
  kQScale
};

// A huge integer saturates.
std::int64_t read_integer(nb::handle value, const char* name) {
  if (Py_ssize_t plain = 0; PyLong_CheckExact(value.ptr()) && nb::try_cast(value, plain)) {
    return plain;
  }
  if (PyIndex_Check(value.ptr()) == 0) {
    throw InvalidType(std::string(name) + " is a " + type_name_of(value) +
                      "; it must be an integer");
  }
  const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (number == -1 && PyErr_Occurred() != nullptr) {
    throw nb::python_error();
  }
  return number;
}

int read_int(nb::handle value, const char* name) {
  const std::int64_t number = read_integer(value, name);
  if (!std::in_range<std::int32_t>(number)) {
    throw InvalidArgument(std::string(name) + " is " + nb::repr(value).c_str() +
                          "; it must fit in a 32-bit integer");
  }
  return static_cast<int>(number);
}

SequenceId read_sequence(nb::handle value) {
  return static_cast<SequenceId>(read_integer(value, "a sequence"));
}

// A tuple, so that no other thread changes it. Reading an array's items one by one would be slow.
nb::tuple items_of(nb::handle value, const char* name) {
  const bool is_plain = nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value);
  const nb::object list =
      !is_plain && nb::hasattr(value, "tolist") ? value.attr("tolist")() : nb::borrow(value);
  if (PySequence_Check(list.ptr()) == 0) {
    throw InvalidType(std::string(name) + " is a " + type_name_of(list) + "; it must be a list");
  }
  return nb::tuple(list);
}

void read_tokens(nb::handle value, const char* name, std::vector<Token>& tokens) {
  // A decode step has a list for each token, so lists are not copied.
  const nb::object items =
      PyList_CheckExact(value.ptr()) ? nb::borrow(value) : items_of(value, name);
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(items.ptr()); ++index) {
    tokens.push_back(read_int(nb::borrow(PySequence_Fast_GET_ITEM(items.ptr(), index)), "a token"));
  }
}

class Batch {
 public:
  Batch(nb::handle sequences, nb::handle tokens, nb::handle counts) {
    if (tokens.is_none() == counts.is_none()) {
      throw InvalidType("exactly one of tokens and counts must be given");
    }
    const char* name = tokens.is_none() ? "counts" : "tokens";
    const nb::tuple ids = items_of(sequences, "sequences");
    const nb::tuple additions = items_of(tokens.is_none() ? counts : tokens, name);
    if (additions.size() != ids.size()) {
      throw InvalidArgument(std::string(name) + " has " + std::to_string(additions.size()) +
                            " entries; expected " + std::to_string(ids.size()) +
                            ", one for each sequence");
    }
    entries_.reserve(ids.size());
    tokens_.reserve(ids.size());
    std::vector<std::size_t> bounds(ids.size() + 1);
    for (std::size_t index = 0; index < ids.size(); ++index) {
      entries_.push_back({read_sequence(field(ids, index))});
      if (tokens.is_none()) {
        entries_.back().anonymous = read_int(field(additions, index), "a count");
      } else {
        read_tokens(field(additions, index), "an entry of tokens", tokens_);
      }
      bounds[index + 1] = tokens_.size();
    }
    for (std::size_t index = 0; index < ids.size(); ++index) {
      entries_[index].tokens = {tokens_.data() + bounds[index], tokens_.data() + bounds[index + 1]};
    }
  }

  [[nodiscard]] std::span<const NewTokens> entries() const { return entries_; }

 private:
  std::vector<Token> tokens_;
  std::vector<NewTokens> entries_;
};

// Another thread may hold the cache's lock for as long as a kernel runs or compiles.
template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release unlocked;
  return call();
}

PagedCacheOptions read_cache_options(const nb::tuple& description, const nb::tuple& fields) {
  const ArrayLibrary library(description);
  const TensorView sample = library.view(field(fields, kSample), "the pool");
  PagedCacheOptions options = {
      .layers = read_int(field(fields, kLayers), "layers"),
      .kv_heads = read_int(field(fields, kKvHeads), "kv_heads"),
      .head_dim = read_int(field(fields, kHeadDim), "head_dim"),
      .value_dim = read_int(field(fields, kValueDim), "value_dim"),
      .page_size = read_int(field(fields, kPageSize), "page_size"),
      .dtype = sample.dtype,
      .device = sample.device,
      .k_scale = library.optional_view(field(fields, kKScale), "k_scale"),
      .v_scale = library.optional_view(field(fields, kVScale), "v_scale"),
      .batch_invariant = static_cast<bool>(nb::bool_(field(fields, kBatchInvariant))),
      .latent = static_cast<bool>(nb::bool_(field(fields, kLatent)))};
  if (!field(fields, kWindow).is_none()) {
    options.window = read_integer(field(fields, kWindow), "window");
  }
  return options;
}

// Returns the step, its buffer and its number of rows. `neighbour` is a tensor on the device.
template <class Make>
nb::tuple new_step(const nb::tuple& description, nb::handle neighbour, std::size_t bytes,
                   const Make& make) {
  const ArrayLibrary library(description);
  const Output buffer = library.new_workspace(neighbour, bytes);
  const Execution execution = library.execution(buffer.view.device);
  const PagedStep step = without_gil(
      [&] { return make(std::span(static_cast<std::byte*>(buffer.view.data), bytes), execution); });
  return nb::make_tuple(step, buffer.array, step.positions().shape[0]);
}

nb::tuple append_batch(PagedKVCache& cache, const nb::tuple& description, nb::handle neighbour,
                       nb::handle sequences, nb::handle tokens, nb::handle counts) {
  const Batch batch(sequences, tokens, counts);
  return new_step(description, neighbour,
                  without_gil([&] { return cache.step_bytes(batch.entries()); }),
                  [&](std::span<std::byte> buffer, const Execution& execution) {
                    return cache.append(batch.entries(), buffer, execution);
                  });
}

nb::tuple fixed_step(PagedKVCache& cache, const nb::tuple& description, nb::handle neighbour,
                     nb::handle sequences, nb::handle max_length, nb::handle tokens,
                     bool shared_prefixes) {
  const StepCapacity capacity = {read_int(sequences, "sequences"),
                                 read_int(max_length, "max_length"), read_int(tokens, "tokens"),
                                 shared_prefixes};
  return new_step(description, neighbour, cache.step_bytes(capacity),
                  [&](std::span<std::byte> buffer, const Execution& execution) {
                    return cache.fixed_step(capacity, buffer, execution);
                  });
}

void refill(PagedKVCache& cache, const nb::tuple& description, PagedStep& step,
            nb::handle sequences, nb::handle tokens, nb::handle counts) {
  const Batch batch(sequences, tokens, counts);
  const Execution execution = ArrayLibrary(description).execution(step.positions().device);
  without_gil([&] { cache.append(batch.entries(), step, execution); });
}

nb::tuple attend(PagedStep& step, const nb::tuple& description, nb::handle layer_number,
                 const nb::tuple& inputs, const nb::tuple& scoring, nb::handle window,
                 bool interleaved, std::int64_t value_dim, bool wants_lse) {
  const ArrayLibrary library(description);
  const int layer = read_int(layer_number, "layer");
  const PagedAttentionOptions read = read_paged_options(scoring);
  StepOptions options{.scale = read.scale,
                      .softcap = read.softcap,
                      .rotary_interleaved = interleaved,
                      .allow_tf32 = read.allow_tf32};
  if (!window.is_none()) {
    options.window = read_integer(window, "window");
  }
  const auto optional = [&](StepField place, const char* name) {
    return library.optional_view(field(inputs, place), name);
  };
  const nb::handle q = field(inputs, kQ);
  StepTensors tensors = {.q = library.view(q, "q"),
                         .k = optional(kK, "k"),
                         .v = optional(kV, "v"),
                         .rotary_cos = optional(kRotaryCos, "rotary_cos"),
                         .rotary_sin = optional(kRotarySin, "rotary_sin"),
                         .positions = optional(kPositions, "positions"),
                         .alibi_slopes = optional(kAlibiSlopes, "alibi_slopes"),
                         .sinks = optional(kSinks, "sinks"),
                         .tree_mask = optional(kTreeMask, "tree_mask"),
                         .q_scale = optional(kQScale, "q_scale")};
  const Output out = library.new_out(q, out_shape(tensors.q, {.rank = 1, .shape = {value_dim}}));
  tensors.out = out.view;
  Output lse;
  if (wants_lse) {
    lse = library.new_lse(q, tensors.q);
    tensors.lse = lse.view;
  }

  struct Plan {
    std::size_t bytes;
    [[nodiscard]] std::size_t workspace_bytes() const { return bytes; }
  };
  plan_and_run(
      library, q, tensors.q.device, [&] { return Plan{step.workspace_bytes(tensors, options)}; },
      [&](const Plan&, const Execution& execution) {
        step.attention(layer, tensors, options, execution);
      });
  return nb::make_tuple(out.array, lse.array);
}

void write_rows(PagedStep& step, const nb::tuple& description, nb::handle layer_number,
                nb::handle k, nb::handle v) {
  const ArrayLibrary library(description);
  const int layer = read_int(layer_number, "layer");
  const TensorView keys = library.view(k, "k");
  const TensorView values = library.optional_view(v, "v").value_or(TensorView{});
  const Execution execution = library.execution(keys.device);
  without_gil([&] { step.write(layer, keys, values, execution); });
}

std::uint64_t add(PagedKVCache& cache, nb::handle given_tokens, std::string_view name_space) {
  std::vector<Token> tokens;
  read_tokens(given_tokens, "tokens", tokens);
  return static_cast<std::uint64_t>(without_gil([&] { return cache.add(tokens, name_space); }));
}

bool fits(const PagedKVCache& cache, nb::handle sequences, nb::handle tokens, nb::handle counts) {
  const Batch batch(sequences, tokens, counts);
  return without_gil([&] { return cache.fits(batch.entries()); });
}

void truncate_sequence(PagedKVCache& cache, nb::handle sequence, nb::handle given_length) {
  const SequenceId id = read_sequence(sequence);
  const int length = read_int(given_length, "length");
  without_gil([&] { cache.truncate(id, length); });
}

// In the order of tilewise._paged_cache.CacheStats.
nb::tuple stats(const PagedKVCache& cache) {
  const auto [sequences, pages, used, cached, free, shared, saved, wasted] =
      without_gil([&] { return cache.stats(); });
  return nb::make_tuple(sequences, pages, used, cached, free, shared, saved, wasted);
}

template <auto kMethod>
auto on_sequence(PagedKVCache& cache, nb::handle sequence) {
  const SequenceId id = read_sequence(sequence);
  return without_gil([&] { return (cache.*kMethod)(id); });
}

std::uint64_t fork_sequence(PagedKVCache& cache, nb::handle sequence) {
  return static_cast<std::uint64_t>(on_sequence<&PagedKVCache::fork>(cache, sequence));
}

}  // namespace

void bind_paged_cache(nb::module_& module) {
  const nb::exception<PoolFull> pool_full(module, "PoolFullError", PyExc_RuntimeError);
  const nb::exception<UnknownSequence> unknown(module, "UnknownSequenceError", PyExc_ValueError);
  const auto any = nb::arg().none();

  nb::class_<PagedStep>(module, "PagedStep")
      .def("attention", attend, nb::arg(), any, nb::arg(), nb::arg(), any, nb::arg(), nb::arg(),
           nb::arg())
      .def("write", write_rows, nb::arg(), any, any, any)
      .def("commit", &PagedStep::commit, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<PagedKVCache>(module, "PagedKVCache")
      .def("__init__",
           [](PagedKVCache* place, const nb::tuple& description, const nb::tuple& fields,
              std::uintptr_t address, std::size_t bytes) {
             const PagedCacheOptions options = read_cache_options(description, fields);
             const std::span pool(std::bit_cast<std::byte*>(address), bytes);
             without_gil([&] { new (place) PagedKVCache(options, pool); });
           })
      .def_static("page_bytes",
                  [](const nb::tuple& description, const nb::tuple& fields) {
                    return PagedKVCache::page_bytes(read_cache_options(description, fields));
                  })
      .def("add", add, any, nb::arg())
      .def("fork", fork_sequence, any)
      .def("truncate", truncate_sequence, any, any)
      .def("free", on_sequence<&PagedKVCache::free>, any)
      .def("length", on_sequence<&PagedKVCache::length>, any)
      .def("block_table", on_sequence<&PagedKVCache::block_table>, any)
      .def("stats", stats)
      .def("fits", fits, any, any, any)
      .def("append", append_batch, nb::arg(), nb::arg(), any, any, any)
      .def("refill", refill, nb::arg(), nb::arg(), any, any, any)
      .def("fixed_step", fixed_step, nb::arg(), nb::arg(), any, any, any, nb::arg());
}

}  // namespace tilewise::bindings
