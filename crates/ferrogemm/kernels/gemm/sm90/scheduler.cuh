// The scheduler warp. A cluster's first turn is fixed, and the others come in rotation or by tickets.
#pragma once
#include "gemm/sm90/split_tail.cuh"
#include "gemm/sm90/tickets.cuh"

// Every warp calls this once, before it uses a barrier.
template <class Config> DEVICE void start_together() {
    sync_block();
    if constexpr (Config::cluster_size > 1) arrive_at_cluster();
    if constexpr (Config::cluster_size > 1 && Config::k_splits == 1) wait_for_cluster();
}

// Blocks that split K reach into each other only with their sums, so every warp puts its wait off until then.
// racecheck hangs if some warps wait at the start and others at the end.
template <class Config> DEVICE void meet_for_split_k() {
    __syncwarp();
    if constexpr (Config::k_splits > 1) wait_for_cluster();
}

// Takes the place of `RoundRobin`.
template <class Config> struct Turns {
    const Parameters& parameters;
    TicketDraw<Config> tickets;
    u32 turn = ClusterTile<Config>::first(), tile = turn;
    // The tiles from this one on are each cut into so many parts.
    u32 first_split = ~0u, parts = 1;
    bool has_started = false;

    // As late as may be, so that the first tile is found while the other warps set up the barriers.
    DEVICE void start() {
        if (!has_started) start_together<Config>();
        has_started = true;
    }

    DEVICE void set_count(u32 tiles) {
        if constexpr (Config::splits_tail) {
            const u32 clusters = ClusterTile<Config>::step(), left = tiles % clusters;
            parts = smaller(clusters / larger(left, 1u), parameters.tail.most_parts);
            if (parts > 1 && left > 0) first_split = tiles - left;
            go_to(turn);
        }
    }

    // Turns a tile of the schedule into this block's share of it, and waits until that may be queued.
    DEVICE void deal(Tile& tile) {
        if (Config::splits_tail && turn >= first_split) {
            // The last part takes more, since the others still have to hand on their sums.
            const i32 part = (turn - first_split) % parts,
                      lead = smaller<i32>(parameters.tail.lead_stages, tile.k_count);
            tile.k_count -= lead;
            tile.narrow_k(part, parts);
            if (part == parts - 1) tile.k_count += lead;
            tile.tail_share = TailShare{turn - first_split, parts}.packed();
        }
        start();
        if constexpr (Config::draws_tickets) tickets.count_tile();
    }

    DEVICE void advance() {
        if constexpr (Config::draws_tickets) start();
        go_to(ClusterTile<Config>::step() + (Config::draws_tickets ? tickets.draw() : turn));
    }

    // Each turn is followed by one draw, so whoever made the last one knows it.
    DEVICE void finish(u32 tiles) const {
        const u32 turns = tiles <= first_split ? tiles : first_split + (tiles - first_split) * parts;
        if (Config::draws_tickets && tickets.draws > 0 && turn + 1 == ClusterTile<Config>::step() + turns)
            tickets.close();
    }

    DEVICE void go_to(u32 next) {
        turn = next;
        tile = Config::splits_tail && turn >= first_split ? first_split + (turn - first_split) / parts : turn;
    }
};

template <class Config> constexpr bool NEEDS_COUNT<Turns<Config>&> = Config::splits_tail;

template <class Config> DEVICE void schedule_tiles(const Parameters& parameters, TileQueue tiles, u32 shared) {
    Turns<Config> turns{parameters, {parameters.tickets, shared}};
    auto queue = [&](Tile tile) {
        turns.deal(tile);
        tiles.push(tile);
    };
    Config::template Schedule<Config>::for_each_tile(parameters, queue, turns);
    turns.start();
    tiles.close();
    meet_for_split_k<Config>();
}
