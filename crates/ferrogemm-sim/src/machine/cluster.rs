//! The state that the warps of a cluster share.

use std::collections::BTreeMap;

use super::grid::Launch;
use crate::causality::{BarrierName, Causality, Site};
use crate::fault::{Result, ensure, fault};
use crate::memory::{GlobalMemory, SharedAddress, SharedMemory};
use crate::units::barrier::Barrier;
use crate::units::copy_queue::{CopyQueue, SmallCopy};
use crate::units::mbarrier::Mbarrier;
use crate::units::tcgen05::Tcgen05;
use crate::units::tensor_core::{TileCache, WgmmaQueue};
use crate::units::tma::BulkStore;

pub struct Block {
    pub shared: SharedMemory,
    pub live_warps: usize,
    pub barriers: [Barrier; 16],
    /// By warp.
    pub wgmma: Vec<WgmmaQueue>,
    pub tile_cache: TileCache,
    /// By warp: what `setmaxnreg` last asked for.
    pub register_requests: Vec<usize>,
    /// By thread.
    pub small_copies: BTreeMap<usize, CopyQueue<SmallCopy>>,
    /// By thread.
    pub bulk_stores: BTreeMap<usize, CopyQueue<BulkStore>>,
}

pub type Completion = Box<dyn FnOnce(&mut Cluster, &mut GlobalMemory) -> Result<()>>;

/// Asynchronous work that completes when the scheduler chooses.
pub struct Event {
    pub complete: Completion,
    pub origin: Site,
}

pub struct Cluster {
    pub blocks: Vec<Block>,
    pub barrier: Barrier,
    pub causality: Causality,
    pub events: Vec<Event>,
    pub prior_grid_running: bool,
    pub tcgen05: Tcgen05,
}

impl Cluster {
    pub fn new(launch: &Launch) -> Self {
        let warps = launch.warps_per_block();
        let block = |_| Block {
            shared: SharedMemory::new(
                launch.kernel.dynamic_shared_start + launch.dynamic_shared_bytes,
            ),
            live_warps: warps,
            barriers: Default::default(),
            wgmma: (0..warps).map(|_| WgmmaQueue::default()).collect(),
            tile_cache: TileCache::default(),
            register_requests: vec![0; warps],
            small_copies: BTreeMap::new(),
            bulk_stores: BTreeMap::new(),
        };
        Self {
            blocks: (0..launch.blocks_per_cluster()).map(block).collect(),
            barrier: Barrier::default(),
            causality: Causality::new(launch.blocks_per_cluster(), warps),
            events: Vec::new(),
            prior_grid_running: launch.overlaps_prior_grid,
            tcgen05: Tcgen05::new(launch.blocks_per_cluster()),
        }
    }

    pub fn live_warps(&self) -> usize {
        self.blocks.iter().map(|block| block.live_warps).sum()
    }

    #[inline]
    pub fn shared(&self, rank: usize) -> Result<&SharedMemory> {
        let block = self.blocks.get(rank).ok_or_else(|| {
            fault!(
                OutOfBounds,
                "shared memory of rank {rank} in a cluster of {}",
                self.blocks.len()
            )
        })?;
        ensure!(
            block.live_warps > 0,
            Race,
            "shared memory of rank {rank} is accessed after that block exited"
        );
        Ok(&block.shared)
    }

    #[inline]
    pub fn shared_mut(&mut self, rank: usize) -> Result<&mut SharedMemory> {
        self.shared(rank)?;
        Ok(&mut self.blocks[rank].shared)
    }

    pub fn mbarrier(&self, address: SharedAddress) -> Result<Mbarrier> {
        Mbarrier::load(self.shared(address.rank())?, address.offset())
    }

    /// See [`Mbarrier::update`].
    pub fn update_mbarrier(
        &mut self,
        address: SharedAddress,
        arrivals: i64,
        bytes: i64,
    ) -> Result<()> {
        let mut barrier = self.mbarrier(address)?;
        let parity = barrier.parity;
        barrier.update(arrivals, bytes)?;
        if barrier.parity != parity {
            self.causality.end_phase(BarrierName::Mbarrier(address));
        }
        barrier.store(self.shared_mut(address.rank())?, address.offset())
    }

    /// Barriers stop waiting for a warp that exits, and the last one ends its block.
    pub fn exit_warp(
        &mut self,
        rank: usize,
        cluster_arrival: Option<u64>,
        global: &mut GlobalMemory,
    ) -> Result<()> {
        let block = &mut self.blocks[rank];
        block.live_warps -= 1;
        block.barriers.iter_mut().for_each(|barrier| barrier.open_if_full(block.live_warps));
        if block.live_warps == 0 {
            self.tcgen05.memories[rank].check_freed()?;
            for (thread, queue) in &mut block.bulk_stores {
                for store in queue.take_all() {
                    ensure!(
                        !store.is_reading,
                        Race,
                        "the block exits while a bulk store of thread {thread} may still read its shared memory"
                    );
                    store.write(global)?;
                }
            }
        }
        if cluster_arrival == Some(self.barrier.generation) {
            self.barrier.arrived -= 1;
        }
        let live_warps = self.live_warps();
        self.barrier.open_if_full(live_warps);
        Ok(())
    }
}
