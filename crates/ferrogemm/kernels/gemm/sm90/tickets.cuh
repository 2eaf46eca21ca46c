// Dynamic scheduling: a cluster draws the number of its next turn from a counter in scratch memory, shortly
// before it needs it. Quick multiprocessors then take more tiles, and neighbouring tiles start together.
#pragma once
#include "common/strided.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/global_flag.cuh"
#include "gemm/sm90/stages.cuh"

template <class Config> struct TicketDraw {
    const Tickets& tickets;
    u32 shared;
    u32 draws = 0, tiles = 0, tiles_wanted = 0;

    // The operand loader says once for each tile that it will soon want the next.
    DEVICE void wait_until_wanted() {
        if (tiles_wanted < tiles) Stages<Config>(shared).tile_wanted().wait(tiles_wanted++ % 2);
    }

    DEVICE void count_tile() {
        wait_until_wanted();
        ++tiles;
    }

    DEVICE u32 draw() {
        const bool is_leader = blockIdx.x % Config::cluster_size == 0;
        if (draws == 0 && is_leader) wait_until_open();
        wait_until_wanted();
        u32 ticket = uniform(is_leader && lane_index() == 0 ? atomicAdd(counter(), 1) : 0);
        if constexpr (Config::cluster_size > 1) ticket = pass_on(ticket, is_leader);
        ++draws;
        return ticket;
    }

    // For the cluster that made the last draw of all.
    DEVICE void close() const {
        if (blockIdx.x % Config::cluster_size == 0 && lane_index() == 0) is_open().lower();
    }

    DEVICE GlobalFlag is_open() const { return {tickets.address}; }
    DEVICE u32* counter() const { return global_pointer<u32>(tickets.address + GlobalFlag::BYTES); }

    // The first block always has a turn if any has, and starts no later.
    DEVICE void wait_until_open() const {
        wait_for_previous_kernel();
        if (blockIdx.x == 0 && lane_index() == 0) {
            *counter() = 0;
            is_open().raise();
        }
        __syncwarp();
        is_open().wait();
    }

    // The second block of a pair asks for the ticket, which also says that it has read the last.
    DEVICE u32 pass_on(u32 ticket, bool is_leader) const {
        const u32 mailbox = shared + SharedLayout<Config>::TICKET;
        const Barrier passed = Stages<Config>(shared).ticket_passed();
        if (!is_leader && lane_index() == 0) {
            passed.arrive_expecting(sizeof(float4));
            release_shared_to_cluster();
            passed.signal_block(0);
        }
        __syncwarp();
        passed.wait_for_cluster(draws % 2);
        if (is_leader && lane_index() == 0) send_to_block(1, mailbox, passed, __uint_as_float(ticket), 0, 0, 0);
        return uniform(is_leader ? ticket : __float_as_uint(load_shared_f32(mailbox)));
    }
};
