// Finds the pages that hold a run of tokens.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <tilewise/sequences.hpp>

namespace tilewise::paging {

// A radix tree of tokens for each namespace, whose edges never cross the end of a page. A node is a
// prefix, not a page: several pages may hold it, or none. So pages computed twice are both right,
// and evicting the pages behind a window does not cut off those after them.
class PrefixIndex {
  struct Node;

 public:
  // A prefix that stays in the tree until it is given to `drop`.
  using Cursor = Node*;

  // `page` holds the matched tokens of its column, up to position `end`.
  struct Hit {
    int page = 0;
    int end = 0;
  };

  PrefixIndex(int pages, int page_size, bool constant_hash);
  PrefixIndex(const PrefixIndex&) = delete;
  PrefixIndex& operator=(const PrefixIndex&) = delete;
  ~PrefixIndex() = default;

  // The longest hit in each column that has one, in order.
  [[nodiscard]] std::vector<Hit> find(std::span<const Token> tokens,
                                      std::string_view name_space) const;

  [[nodiscard]] Cursor open(std::span<const Token> tokens, std::string_view name_space);
  [[nodiscard]] static Cursor copy(Cursor cursor);
  void drop(Cursor cursor);
  [[nodiscard]] static int length(Cursor cursor) { return cursor->end; }
  void shorten(Cursor& cursor, int length);
  // Moves on by tokens that fit in `page`, and records that it holds them and those before them.
  void extend(Cursor& cursor, std::span<const Token> tokens, int page);

  // How many of its first slots can be found.
  [[nodiscard]] int slots(int page) const;
  void forget(int page);

  [[nodiscard]] std::size_t nodes() const { return edges_.size() + roots_.size(); }

 private:
  // A member, or the head, of a circular list.
  struct Link {
    Link* previous = this;
    Link* next = this;
    Node* node = nullptr;  // a page's: where its tokens end; a node's: itself
    int page = -1;

    [[nodiscard]] bool alone() const { return next == this; }
    void insert_before(Link& other);
    void unlink();
  };

  struct Node {
    Node* parent = nullptr;
    const std::string* name_space = nullptr;  // of a root
    std::vector<Token> tokens;                // those after the parent's
    int end = 0;                              // the prefix's length
    int references = 0;                       // children, cursors and pages that end here
    // The pages that end here, and the children in the same column that have sources. Oldest first,
    // so that all hits share one page.
    Link sources;
    Link as_source;
  };

  struct Edge {
    const Node* parent;
    Token first;
    friend bool operator==(const Edge&, const Edge&) = default;
  };

  struct EdgeHash {
    bool constant;
    std::size_t operator()(const Edge& edge) const noexcept;
  };

  [[nodiscard]] bool starts_a_page(const Node& node) const;
  [[nodiscard]] static int page_of(const Node& node);
  Node* new_child(Node* parent, std::span<const Token> tokens);
  Node* split(Node* node, int end);
  Node* descend(Node* node, std::span<const Token> tokens);
  void move(Cursor& cursor, Node* node);

  int page_size_;
  std::vector<Link> pages_;
  // Both keep their elements' addresses.
  std::unordered_map<std::string, Node> roots_;
  std::unordered_map<Edge, Node, EdgeHash> edges_;
};

}  // namespace tilewise::paging
