// Finding and replacing the tensors in boxed arguments.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <ATen/core/ivalue.h>

#include <utility>
#include <vector>

namespace castplan::detail {

/// A copy of `value` with `change` applied to each tensor in it, through lists, tuples and dicts.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change&& change) {
  if (value.isTensor()) {
    return change(value.toTensor());
  }
  if (value.isList()) {
    c10::impl::GenericList items(value.toList().elementType());
    for (const auto& item : value.toListRef()) {
      items.push_back(map_tensors(item, change));
    }
    return items;
  }
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const auto& item : value.toTupleRef().elements()) {
      items.push_back(map_tensors(item, change));
    }
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isGenericDict()) {
    auto entries = value.toGenericDict().copy();
    for (const auto& entry : entries) {
      entry.setValue(map_tensors(entry.value(), change));
    }
    return entries;
  }
  return value;
}

}  // namespace castplan::detail
