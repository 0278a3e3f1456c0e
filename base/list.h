/* An intrusive, circular, doubly linked list. A node that is on no list points at itself. */
#pragma once

#include "base/util.h"

struct list {
    struct list *next, *previous;
};

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_append(struct list *list, struct list *node)
{
    node->previous = list->previous;
    node->next = list;
    list->previous->next = node;
    list->previous = node;
}

static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Moves all of the other list's nodes to the end. */
static inline void list_splice(struct list *list, struct list *other)
{
    if (list_empty(other))
        return;
    other->next->previous = list->previous;
    list->previous->next = other->next;
    other->previous->next = list;
    list->previous = other->previous;
    list_init(other);
}

/* The item after node, whose own node lies at offset within it; NULL at the end. */
static inline void *list_after(const struct list *list, const struct list *node, size_t offset)
{
    return node->next == list ? NULL : (char *)node->next - offset;
}

#define list_first(list, type, member) ((type *)list_after(list, list, offsetof(type, member)))

/* Declares `item`. The body may remove or free the current item, but no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): type and item are declarators
#define list_for_each(type, item, head, member)                                                    \
    for (type *item = list_after(head, head, offsetof(type, member)), *item##_next;                \
         item && (item##_next = list_after(head, &item->member, offsetof(type, member)), true);    \
         item = item##_next)
// NOLINTEND(bugprone-macro-parentheses)
