#include "paging/prefix_index.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace tilewise::paging {
namespace {

int common_length(std::span<const Token> first, std::span<const Token> second) {
  return static_cast<int>(std::ranges::mismatch(first, second).in1 - first.begin());
}

}  // namespace

void PrefixIndex::Link::insert_before(Link& other) {
  previous = other.previous;
  next = &other;
  previous->next = this;
  other.previous = this;
}

void PrefixIndex::Link::unlink() {
  previous->next = next;
  next->previous = previous;
  previous = this;
  next = this;
}

std::size_t PrefixIndex::EdgeHash::operator()(const Edge& edge) const noexcept {
  constexpr std::uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  return constant ? 0
                  : reinterpret_cast<std::uintptr_t>(edge.parent) +
                        (static_cast<std::uint64_t>(edge.first) * kOddMultiplier);
}

PrefixIndex::PrefixIndex(int pages, int page_size, bool constant_hash)
    : page_size_(page_size),
      pages_(pages),
      edges_(2 * static_cast<std::size_t>(pages), EdgeHash{constant_hash}) {
  for (int page = 0; page < pages; ++page) {
    pages_[page].page = page;
  }
}

std::vector<PrefixIndex::Hit> PrefixIndex::find(std::span<const Token> tokens,
                                                std::string_view name_space) const {
  std::vector<Hit> hits;
  const auto root = roots_.find(std::string(name_space));
  const Node* node = root == roots_.end() ? nullptr : &root->second;
  while (node != nullptr && !tokens.empty()) {
    const auto edge = edges_.find({node, tokens.front()});
    if (edge == edges_.end()) {
      break;
    }
    const Node& child = edge->second;
    const int common = common_length(child.tokens, tokens);
    const int end = node->end + common;
    if (!child.sources.alone()) {
      if (!starts_a_page(child)) {
        hits.pop_back();
      }
      hits.push_back({page_of(child), end});
    }
    tokens = tokens.subspan(common);
    node = end == child.end ? &child : nullptr;
  }
  return hits;
}

PrefixIndex::Cursor PrefixIndex::open(std::span<const Token> tokens, std::string_view name_space) {
  auto& [name, root] = *roots_.try_emplace(std::string(name_space)).first;
  root.name_space = &name;
  return copy(descend(&root, tokens));
}

PrefixIndex::Cursor PrefixIndex::copy(Cursor cursor) {
  ++cursor->references;
  return cursor;
}

void PrefixIndex::drop(Cursor cursor) {
  Node* node = cursor;
  while (--node->references == 0) {
    Node* parent = node->parent;
    if (parent == nullptr) {
      roots_.erase(roots_.find(*node->name_space));
      return;
    }
    edges_.erase({parent, node->tokens.front()});
    node = parent;
  }
}

void PrefixIndex::shorten(Cursor& cursor, int length) {
  Node* node = cursor;
  while (node->parent != nullptr && node->parent->end >= length) {
    node = node->parent;
  }
  move(cursor, node->end > length ? split(node, length) : node);
}

void PrefixIndex::extend(Cursor& cursor, std::span<const Token> tokens, int page) {
  Link& link = pages_[page];
  // The common case in decoding: only this cursor and this page refer to the node.
  if (link.node == cursor && cursor->references == 2) {
    cursor->tokens.insert(cursor->tokens.end(), tokens.begin(), tokens.end());
    cursor->end += static_cast<int>(tokens.size());
    return;
  }
  move(cursor, descend(cursor, tokens));
  forget(page);
  link.node = copy(cursor);
  Link* source = &link;
  for (Node* node = cursor;; node = node->parent) {
    const bool had_sources = !node->sources.alone();
    source->insert_before(node->sources);
    if (had_sources || starts_a_page(*node)) {
      return;
    }
    source = &node->as_source;
  }
}

int PrefixIndex::slots(int page) const {
  const Node* node = pages_[page].node;
  return node == nullptr ? 0 : ((node->end - 1) % page_size_) + 1;
}

void PrefixIndex::forget(int page) {
  Node* last = std::exchange(pages_[page].node, nullptr);
  if (last == nullptr) {
    return;
  }
  pages_[page].unlink();
  for (Node* node = last; node->sources.alone() && !starts_a_page(*node); node = node->parent) {
    node->as_source.unlink();
  }
  drop(last);
}

bool PrefixIndex::starts_a_page(const Node& node) const {
  return node.parent->end % page_size_ == 0;
}

int PrefixIndex::page_of(const Node& node) {
  const Link* source = node.sources.next;
  while (source->page < 0) {
    source = source->node->sources.next;
  }
  return source->page;
}

PrefixIndex::Node* PrefixIndex::new_child(Node* parent, std::span<const Token> tokens) {
  Node& child = edges_.try_emplace({parent, tokens.front()}).first->second;
  child.parent = copy(parent);
  child.tokens.assign(tokens.begin(), tokens.end());
  child.end = parent->end + static_cast<int>(tokens.size());
  child.as_source.node = &child;
  return &child;
}

// Returns a new node for the prefix of length `end`, between `node` and its parent.
PrefixIndex::Node* PrefixIndex::split(Node* node, int end) {
  Node* parent = node->parent;
  const int kept = end - parent->end;
  auto lower = edges_.extract({parent, node->tokens.front()});
  Node* upper = new_child(parent, std::span(node->tokens).first(kept));
  if (!node->sources.alone()) {
    if (!starts_a_page(*node)) {
      upper->as_source.insert_before(node->as_source);
      node->as_source.unlink();
    }
    node->as_source.insert_before(upper->sources);
  }
  move(node->parent, upper);
  node->tokens.erase(node->tokens.begin(), node->tokens.begin() + kept);
  lower.key() = {upper, node->tokens.front()};
  edges_.insert(std::move(lower));
  return upper;
}

// Tokens that are not in the tree yet must lie in one page.
PrefixIndex::Node* PrefixIndex::descend(Node* node, std::span<const Token> tokens) {
  while (!tokens.empty()) {
    const auto edge = edges_.find({node, tokens.front()});
    if (edge == edges_.end()) {
      return new_child(node, tokens);
    }
    Node* child = &edge->second;
    const int common = common_length(child->tokens, tokens);
    const int end = node->end + common;
    node = end < child->end ? split(child, end) : child;
    tokens = tokens.subspan(common);
  }
  return node;
}

void PrefixIndex::move(Cursor& cursor, Node* node) { drop(std::exchange(cursor, copy(node))); }

}  // namespace tilewise::paging
