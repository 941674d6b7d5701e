#include "parallel/comm/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "diagnostics/error.h"
#include "parallel/comm/detail/tree.h"
#include "parallel/comm/flight.h"

namespace meshtrain::parallel {
namespace {

// Gloo does not refuse a tensor that is not contiguous: it gives a wrong result.
at::Tensor flat(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "only contiguous tensors can be communicated");
  return tensor.view({tensor.numel()});
}

at::Tensor by_rank(const at::Tensor& all, const at::Tensor& own, int ranks) {
  TORCH_CHECK(all.dtype() == own.dtype(), "both ends of a collective must have one dtype");
  return flat(all).view({ranks, own.numel()});
}

int64_t bytes_of(const at::Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); }

Wait finished() {
  return [] {};
}

/// After a failure the rank still counts as waiting, since that is what the others need to know.
void call_transport(const Operation& operation, const std::string& group, const Activity& activity,
                    const std::function<void()>& call) {
  const auto failure = [&](const std::string& cause) {
    return PeerError("the ", operation.name, " of the group '", group,
                     "' failed: ", cause.substr(0, cause.find('\n')));
  };
  try {
    activity.begin_wait(operation);
    call();
    activity.end_wait();
  } catch (const TimedOut& error) {
    throw failure(concat(error.what(), " (comm.train_timeout_seconds)"));
  } catch (const c10::DistError& error) {  // NCCL's and the store's
    throw failure(error.what_without_backtrace());
  } catch (const std::runtime_error& error) {  // Gloo's
    throw failure(error.what());
  }
}

/// The header of a rank's text in a concatenated message: the rank, and the text's length.
using Label = std::array<int64_t, 2>;

std::string labelled(int rank, const std::string& text) {
  const Label label{rank, std::ssize(text)};
  return std::string(reinterpret_cast<const char*>(label.data()), sizeof(label)) + text;
}

std::vector<std::string> by_label(std::string_view joined, int ranks) {
  std::vector<std::string> texts(ranks);
  while (!joined.empty()) {
    Label label{};
    std::memcpy(label.data(), joined.data(), sizeof(label));
    texts.at(label[0]) = joined.substr(sizeof(label), label[1]);
    joined.remove_prefix(sizeof(label) + label[1]);
  }
  return texts;
}

}  // namespace

Group::Group(const std::string& name, int rank, int size, std::unique_ptr<Transport> transport,
             Activity activity, Ledger::Account account, const device::Streams& streams)
    : state_(std::make_shared<State>(State{.name = name,
                                           .rank = rank,
                                           .size = size,
                                           .transport = std::move(transport),
                                           .activity = std::move(activity),
                                           .account = std::move(account),
                                           .stream = device::SideStream(streams, name),
                                           .device = streams.device,
                                           .concurrent = streams.concurrent})) {}

void Group::set_timeout(std::chrono::seconds timeout) const {
  if (state_->transport) state_->transport->set_timeout(timeout);
}

Operation Group::next_collective(const char* name, const at::Tensor& own) const {
  return {.name = name, .number = ++state_->collectives, .bytes = bytes_of(own)};
}

Wait Group::start(const Operation& operation, device::Accesses accesses,
                  const std::function<Wait(Transport&)>& begin, const StreamWork& before,
                  const StreamWork& after) const {
  Flight flight;
  const device::Span launch = flight.launch(operation, accesses, state_->name, size());
  for (const StreamWork* work : {&before, &after}) {
    std::ranges::copy(work->accesses.reads, std::back_inserter(accesses.reads));
    std::ranges::copy(work->accesses.writes, std::back_inserter(accesses.writes));
  }
  Wait wait;
  // On a GPU what follows is queued behind the operation. On the host it must await the result.
  std::function<void()> on_arrival = after.run;
  device::SideStream::Pending pending;
  const Ledger::Account::Ticket ticket = state_->account.start([&] {
    pending = state_->stream.start(std::move(accesses), [&] {
      before.run();
      call_transport(operation, state_->name, state_->activity,
                     [&] { wait = begin(*state_->transport); });
      if (state_->device.is_cuda()) std::exchange(on_arrival, finished())();
    });
  });
  return [state = state_, operation, flight, ticket, pending = std::move(pending),
          wait = std::move(wait), on_arrival = std::move(on_arrival)]() mutable {
    const device::Span span = flight.wait(state->name);
    state->account.wait(ticket, [&] {
      state->stream.join(std::move(pending), [&] {
        call_transport(operation, state->name, state->activity, wait);
        on_arrival();
      });
    });
  };
}

Wait Group::all_gather(const at::Tensor& all, const at::Tensor& own,
                       const StreamWork& after) const {
  const at::Tensor rows = by_rank(all, own, size());
  if (size() == 1 || own.numel() == 0) {
    return [rows, own, after] {
      rows[0].copy_(flat(own));
      after.run();
    };
  }
  ++state_->traffic.all_gathers;
  state_->traffic.bytes_sent += Traffic::of_gather_or_scatter(bytes_of(own), size());
  return start(
      next_collective("all-gather", own), {.reads = {own}, .writes = {all}},
      [&](Transport& via) { return via.all_gather(rows, flat(own)); }, {}, after);
}

Wait Group::reduce_scatter(const at::Tensor& own, const at::Tensor& all, const StreamWork& before,
                           const StreamWork& after) const {
  const at::Tensor rows = by_rank(all, own, size());
  if (size() == 1 || own.numel() == 0) {
    return [rows, own, before, after] {
      before.run();
      flat(own).copy_(rows[0]);
      after.run();
    };
  }
  ++state_->traffic.reduce_scatters;
  state_->traffic.bytes_sent += Traffic::of_gather_or_scatter(bytes_of(own), size());
  return start(
      next_collective("reduce-scatter", own), {.reads = {all}, .writes = {own}},
      [&](Transport& via) { return via.reduce_scatter(flat(own), rows); }, before, after);
}

Wait Group::all_reduce(const at::Tensor& values) const {
  if (size() == 1 || values.numel() == 0) return finished();
  ++state_->traffic.all_reduces;
  state_->traffic.bytes_sent += Traffic::of_all_reduce(bytes_of(values), size());
  return start(next_collective("all-reduce", values), {.writes = {values}},
               [&](Transport& via) { return via.all_reduce(flat(values)); });
}

Wait Group::shift(const at::Tensor& outgoing, const at::Tensor& incoming, int distance) const {
  return exchange({{.tensor = outgoing, .peer = (rank() + distance) % size()}},
                  {{.tensor = incoming, .peer = (rank() + size() - distance) % size()}});
}

// The all-to-all is made of sends, as NCCL's is.
Wait Group::all_to_all(std::vector<Message> sends, std::vector<Message> receives) const {
  const auto take_own = [&](std::vector<Message>& messages) {
    const auto own = std::ranges::stable_partition(
        messages, [&](const Message& one) { return one.peer != rank(); });
    std::vector<Message> taken(own.begin(), own.end());
    messages.erase(own.begin(), own.end());
    return taken;
  };
  const std::vector<Message> from = take_own(sends);
  const std::vector<Message> to = take_own(receives);
  Wait wait = exchange(sends, receives, "all-to-all");
  for (size_t i = 0; i < to.size(); ++i) to[i].tensor.copy_(from.at(i).tensor);
  return wait;
}

Wait Group::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                     const char* name) const {
  const auto flattened = [&](const std::vector<Message>& messages) {
    std::vector<Message> result;
    for (const auto& [tensor, peer] : messages) {
      TORCH_CHECK(peer >= 0 && peer < size() && peer != rank(), "no such peer: ", peer);
      if (tensor.numel() > 0) result.push_back({.tensor = flat(tensor), .peer = peer});
    }
    return result;
  };
  const std::vector<Message> outgoing = flattened(sends);
  const std::vector<Message> incoming = flattened(receives);
  if (outgoing.empty() && incoming.empty()) return finished();
  device::Accesses accesses;
  for (const Message& message : outgoing) {
    state_->traffic.bytes_sent += bytes_of(accesses.reads.emplace_back(message.tensor));
    state_->traffic.bytes_exchanged += bytes_of(message.tensor);
  }
  for (const Message& message : incoming) accesses.writes.push_back(message.tensor);
  return start({.name = name}, std::move(accesses),
               [&](Transport& via) { return via.exchange(outgoing, incoming); });
}

at::Tensor Group::stack(const at::Tensor& own) const {
  std::vector<int64_t> shape = own.sizes().vec();
  shape.insert(shape.begin(), size());
  at::Tensor all = own.new_empty(shape);
  all_gather(all, own.contiguous())();
  return all;
}

void Group::send_text(const std::string& text, int to) const {
  const at::Tensor length = at::full({1}, std::ssize(text), at::kLong);
  const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  text.copy(static_cast<char*>(bytes.data_ptr()), text.size());
  for (const at::Tensor& part : {length, bytes}) {
    exchange({{.tensor = part.to(state_->device), .peer = to}}, {})();
  }
}

std::string Group::receive_text(int from) const {
  const auto receive = [&](int64_t count, at::ScalarType dtype) {
    const at::Tensor part = at::empty({count}, at::TensorOptions(state_->device).dtype(dtype));
    exchange({}, {{.tensor = part, .peer = from}})();
    return part.cpu();
  };
  const at::Tensor bytes = receive(receive(1, at::kLong).item<int64_t>(), at::kByte);
  const auto* begin = static_cast<const char*>(bytes.data_ptr());
  return {begin, begin + bytes.numel()};
}

std::string Group::join_towards_root(std::string own) const {
  for (const int child : tree_children(rank(), size())) own += receive_text(child);
  if (rank() == 0) return own;
  send_text(own, tree_parent(rank()));
  return "";
}

std::string Group::broadcast(std::string text) const {
  if (rank() > 0) text = receive_text(tree_parent(rank()));
  for (const int child : tree_children(rank(), size())) send_text(text, child);
  return text;
}

std::vector<std::string> Group::collect(const std::string& own) const {
  return by_label(join_towards_root(labelled(rank(), own)), rank() == 0 ? size() : 0);
}

std::vector<std::string> Group::share(const std::string& own) const {
  return by_label(broadcast(join_towards_root(labelled(rank(), own))), size());
}

void Group::barrier() const { std::ignore = broadcast(join_towards_root("")); }

}  // namespace meshtrain::parallel
