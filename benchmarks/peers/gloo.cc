/*
 * Gloo over TCP, its only transport for host memory without RDMA. colld-run starts the ranks. An
 * exception ends the process with its message.
 */
#include "benchmarks/peers/backend.h"
#include <cstdlib>
#include <cstring>
#include <functional>
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <string>

using Reduction = void (*)(void *, const void *, const void *, size_t);

static std::shared_ptr<gloo::rendezvous::Context> context;
static std::function<void()> prepared;

static std::string variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

void backend_start(const char *folder, int *rank, int *ranks)
{
    *rank = std::stoi(variable("COLL_RANK"));
    *ranks = std::stoi(variable("COLL_SIZE"));
    gloo::transport::tcp::attr loopback;
    loopback.iface = "lo";
    loopback.ai_family = AF_INET;
    auto device = gloo::transport::tcp::CreateDevice(loopback);
    gloo::rendezvous::FileStore store(folder);
    context = std::make_shared<gloo::rendezvous::Context>(*rank, *ranks);
    context->connectFullMesh(store, device);
    backend_barrier(); /* The store takes its files with it. */
}

void backend_stop(void)
{
    backend_barrier();
    prepared = nullptr;
    context = nullptr;
}

static std::function<void()> allreduce_prepare(const backend_call &c)
{
    auto options = std::make_shared<gloo::AllreduceOptions>(context);
    options->setInput(c.send, c.count);
    options->setOutput(c.recv, c.count);
    options->setReduceFunction(static_cast<Reduction>(gloo::sum<float>));
    return [options] { gloo::allreduce(*options); };
}

/* This older algorithm needs fewer messages, but works only in place. */
static std::function<void()> halving_doubling_prepare(const backend_call &c)
{
    auto algorithm = std::make_shared<gloo::AllreduceHalvingDoubling<float>>(
        context, std::vector<float *>{c.recv}, c.count);
    return [algorithm, c] {
        memcpy(c.recv, c.send, c.count * sizeof(float));
        algorithm->run();
    };
}

/* Its only reduce-scatter destroys its input, so it gets a copy. */
static std::function<void()> reduce_scatter_prepare(const backend_call &c)
{
    auto copy = std::make_shared<std::vector<float>>(c.count * context->size);
    auto algorithm = std::make_shared<gloo::ReduceScatterHalvingDoubling<float>>(
        context, std::vector<float *>{copy->data()}, copy->size(),
        std::vector<int>(context->size, c.count));
    return [copy, algorithm, c] {
        memcpy(copy->data(), c.send, copy->size() * sizeof(float));
        algorithm->run();
        memcpy(c.recv, copy->data(), c.count * sizeof(float));
    };
}

template <typename Options>
static std::function<void()> blocks_prepare(const backend_call &c, size_t send_blocks,
                                            void (*collective)(Options &))
{
    auto options = std::make_shared<Options>(context);
    options->setInput(c.send, c.count * send_blocks);
    options->setOutput(c.recv, c.count * context->size);
    return [options, collective] { collective(*options); };
}

static std::function<void()> broadcast_prepare(const backend_call &c)
{
    auto options = std::make_shared<gloo::BroadcastOptions>(context);
    options->setOutput(c.recv, c.count);
    options->setRoot(0);
    return [options] { gloo::broadcast(*options); };
}

static std::function<void()> sendrecv_prepare(const backend_call &c)
{
    using Buffer = std::shared_ptr<gloo::transport::UnboundBuffer>;
    Buffer send = context->createUnboundBuffer(c.send, c.count * sizeof(float));
    Buffer recv = context->createUnboundBuffer(c.recv, c.count * sizeof(float));
    return [send, recv, c] {
        const uint64_t slot = 1;
        recv->recv(c.previous, slot);
        send->send(c.next, slot);
        recv->waitRecv();
        send->waitSend();
    };
}

static std::function<void()> call_prepare(const backend_call &c)
{
    switch (c.kind) {
    case CALL_ALLREDUCE:
        if (variable("PEER_ALGORITHM") == "halving-doubling")
            return halving_doubling_prepare(c);
        return allreduce_prepare(c);
    case CALL_ALLGATHER:
        return blocks_prepare(c, 1, gloo::allgather);
    case CALL_REDUCE_SCATTER:
        return reduce_scatter_prepare(c);
    case CALL_BROADCAST:
        return broadcast_prepare(c);
    case CALL_ALLTOALL:
        return blocks_prepare(c, context->size, gloo::alltoall);
    case CALL_SENDRECV:
        return sendrecv_prepare(c);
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
    gloo::BarrierOptions options(context);
    gloo::barrier(options);
}

void backend_combine(double *values, size_t count, bool maximum)
{
    Reduction largest = gloo::max<double>, sum = gloo::sum<double>;
    gloo::AllreduceOptions options(context);
    options.setOutput(values, count);
    options.setReduceFunction(maximum ? largest : sum);
    options.setTag(1);
    gloo::allreduce(options);
}
