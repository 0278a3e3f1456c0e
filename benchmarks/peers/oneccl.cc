/* oneCCL for CPUs. Intel MPI's launcher starts the ranks. An exception ends the process. */
#include "benchmarks/peers/backend.h"
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <oneapi/ccl.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>

/* The CPU archive calls Intel's profiler through these, unless they are null, but lacks them. */
extern "C" {
void *__itt_domain_create_ptr__3_0, *__itt_event_create_ptr__3_0, *__itt_event_end_ptr__3_0,
    *__itt_event_start_ptr__3_0, *__itt_metadata_add_ptr__3_0, *__itt_string_handle_create_ptr__3_0,
    *__itt_task_begin_ptr__3_0, *__itt_task_end_ptr__3_0, *__itt_thread_set_name_ptr__3_0;
}

static constexpr auto FLOAT = ccl::datatype::float32;
static constexpr auto SUM = ccl::reduction::sum;

static std::optional<ccl::communicator> world;
static std::function<void()> prepared;

static int variable(const char *name)
{
    const char *value = getenv(name);
    if (!value)
        throw std::runtime_error(std::string(name) + " is not set");
    return std::stoi(value);
}

static ccl::shared_ptr_class<ccl::kvs> store_create(const std::string &path)
{
    auto store = ccl::create_main_kvs();
    ccl::kvs::address_type address = store->get_address();
    std::ofstream(path + ".new").write(address.data(), address.size());
    std::filesystem::rename(path + ".new", path);
    return store;
}

static ccl::shared_ptr_class<ccl::kvs> store_join(const std::string &path)
{
    ccl::kvs::address_type address;
    for (int tries = 0; tries < 6000; tries++) {
        if (std::ifstream(path).read(address.data(), address.size()))
            return ccl::create_kvs(address);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    throw std::runtime_error("rank 0 wrote no address to " + path);
}

void backend_start(const char *folder, int *rank, int *ranks)
{
    *rank = variable("PMI_RANK");
    *ranks = variable("PMI_SIZE");
    ccl::init();
    std::string path = std::string(folder) + "/address";
    world = ccl::create_communicator(*ranks, *rank, *rank ? store_join(path) : store_create(path));
}

void backend_stop(void)
{
    backend_barrier();
    prepared = nullptr;
    world.reset();
}

/* With these, oneCCL builds the schedule of a call once, and keeps it. */
template <typename Attributes> static Attributes attributes_create(const backend_call &c)
{
    auto attributes = ccl::create_operation_attr<Attributes>();
    attributes.template set<ccl::operation_attr_id::to_cache>(true);
    attributes.template set<ccl::operation_attr_id::match_id>(
        ccl::string_class(std::to_string(c.count)));
    return attributes;
}

static void ring_step(const backend_call &c)
{
    ccl::event received = ccl::recv(c.recv, c.count, FLOAT, c.previous, *world);
    ccl::event sent = ccl::send(c.send, c.count, FLOAT, c.next, *world);
    sent.wait();
    received.wait();
}

static std::function<void()> call_prepare(const backend_call &c)
{
    switch (c.kind) {
    case CALL_ALLREDUCE:
        return [c, cached = attributes_create<ccl::allreduce_attr>(c)] {
            ccl::allreduce(c.send, c.recv, c.count, FLOAT, SUM, *world, cached).wait();
        };
    case CALL_ALLGATHER:
        return [c, cached = attributes_create<ccl::allgather_attr>(c)] {
            ccl::allgather(c.send, c.recv, c.count, FLOAT, *world, cached).wait();
        };
    case CALL_REDUCE_SCATTER:
        return [c, cached = attributes_create<ccl::reduce_scatter_attr>(c)] {
            ccl::reduce_scatter(c.send, c.recv, c.count, FLOAT, SUM, *world, cached).wait();
        };
    case CALL_BROADCAST:
        return [c, cached = attributes_create<ccl::broadcast_attr>(c)] {
            ccl::broadcast(c.recv, c.count, FLOAT, 0, *world, cached).wait();
        };
    case CALL_ALLTOALL:
        return [c, cached = attributes_create<ccl::alltoall_attr>(c)] {
            ccl::alltoall(c.send, c.recv, c.count, FLOAT, *world, cached).wait();
        };
    case CALL_SENDRECV:
        return [c] { ring_step(c); };
    }
    abort();
}

void backend_prepare(const backend_call *call)
{
    prepared = call_prepare(*call);
}

void backend_run(uint64_t calls)
{
    for (uint64_t i = 0; i < calls; i++)
        prepared();
}

void backend_barrier(void)
{
    ccl::barrier(*world).wait();
}

void backend_combine(double *values, size_t count, bool maximum)
{
    auto reduction = maximum ? ccl::reduction::max : ccl::reduction::sum;
    ccl::allreduce(values, values, count, ccl::datatype::float64, reduction, *world).wait();
}
