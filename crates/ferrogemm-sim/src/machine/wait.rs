//! What a thread can sleep on.

use super::cluster::Cluster;
use super::registers::lanes;
use crate::memory::SharedAddress;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// For these lanes of the same warp to reach the same instruction.
    Lanes(u32),
    Mbarrier {
        address: SharedAddress,
        parity: bool,
    },
    NamedBarrier {
        rank: usize,
        id: usize,
        generation: u64,
    },
    ClusterBarrier {
        generation: u64,
    },
    /// For the four warps from `first_warp` to commit a wgmma group.
    Warpgroup {
        rank: usize,
        first_warp: usize,
        group: u32,
    },
    /// For a block to begin this many allocations and deallocations.
    TensorMemoryPeer {
        rank: usize,
        calls: u64,
    },
    PriorGrid,
}

impl Wait {
    pub fn is_over(self, cluster: &Cluster) -> bool {
        match self {
            // The warp ends this wait itself, when its paths merge or exit.
            Self::Lanes(_) => false,
            // A broken barrier wakes the thread, whose instruction then reports it.
            Self::Mbarrier { address, parity } => {
                !cluster.mbarrier(address).is_ok_and(|barrier| barrier.parity == parity)
            }
            Self::NamedBarrier { rank, id, generation } => {
                cluster.blocks[rank].barriers[id].generation > generation
            }
            Self::ClusterBarrier { generation } => cluster.barrier.generation > generation,
            Self::Warpgroup { rank, first_warp, group } => {
                let queues = &cluster.blocks[rank].wgmma[first_warp..first_warp + 4];
                queues.iter().all(|queue| queue.committed >= group)
            }
            Self::TensorMemoryPeer { rank, calls } => {
                cluster.tcgen05.memories[rank].collective_calls >= calls
            }
            Self::PriorGrid => !cluster.prior_grid_running,
        }
    }

    pub fn describe(self, cluster: &Cluster) -> String {
        match self {
            Self::Lanes(mask) => {
                format!("lanes {:?} of the same warp", lanes(mask).collect::<Vec<_>>())
            }
            Self::Mbarrier { address, parity } => {
                let state = cluster.mbarrier(address).map_or_else(
                    |fault| fault.to_string(),
                    |b| {
                        format!(
                            "{} of {} arrivals and {} bytes",
                            b.pending, b.expected, b.pending_bytes
                        )
                    },
                );
                format!(
                    "parity {} of the mbarrier at {address}, which lacks {state}",
                    u8::from(parity)
                )
            }
            Self::NamedBarrier { rank, id, .. } => {
                let block = &cluster.blocks[rank];
                let barrier = block.barriers[id];
                let expected = barrier.expected.unwrap_or(block.live_warps);
                format!("barrier {id}, which has {} of {expected} warps", barrier.arrived)
            }
            Self::ClusterBarrier { .. } => format!(
                "the cluster barrier, which has {} of {} warps",
                cluster.barrier.arrived,
                cluster.live_warps()
            ),
            Self::Warpgroup { group, .. } => format!("the warpgroup to commit wgmma group {group}"),
            Self::TensorMemoryPeer { rank, .. } => {
                format!("rank {rank} to allocate or free tensor memory too")
            }
            Self::PriorGrid => "the previous grid".to_owned(),
        }
    }
}
