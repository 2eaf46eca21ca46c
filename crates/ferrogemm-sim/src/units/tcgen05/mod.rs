//! Blackwell's tensor cores: tensor memory, and the work that single threads queue on it.

pub mod descriptor;
pub mod memory;
pub mod product;

use std::collections::{HashMap, VecDeque};

use crate::fault::{Result, ensure};
use crate::machine::cluster::Cluster;
use crate::memory::{Chunk, SharedAddress, SharedMemory, spoil_changes};
use memory::{Access, TensorMemory};
use product::Product;

/// Chunks of shared memory that are read at some moment between issue and completion.
pub struct SharedRead {
    pub rank: usize,
    pub offsets: Vec<usize>,
    chunks: Vec<Chunk>,
}

impl SharedRead {
    pub fn start(rank: usize, shared: &SharedMemory, offsets: Vec<usize>) -> Result<Self> {
        Ok(Self { rank, chunks: shared.chunks(&offsets)?, offsets })
    }

    fn finish(mut self, cluster: &Cluster) -> Result<Vec<Chunk>> {
        spoil_changes(&mut self.chunks, &cluster.shared(self.rank)?.chunks(&self.offsets)?);
        Ok(self.chunks)
    }
}

pub enum Work {
    Product(Box<Product>),
    /// Rows of one or two chunks each, repeated until they fill the lanes.
    Copy {
        source: SharedRead,
        rows: usize,
        column: usize,
    },
    /// Arrives on each of these mbarriers.
    Commit(Vec<SharedAddress>),
}

/// The accesses that a piece of work keeps in flight, each with the rank of its block.
pub type Held = Vec<(usize, Access)>;

/// The state of one cluster. Threads and warps are counted across it.
#[derive(Default)]
pub struct Tcgen05 {
    /// By rank.
    pub memories: Vec<TensorMemory>,
    /// By thread.
    queues: HashMap<usize, VecDeque<(Work, Held)>>,
    cta_group: Option<usize>,
    /// Counts the fences and completions, to order them.
    clock: u64,
    /// By warp: when it last executed `fence::after_thread_sync`.
    acquired_at: HashMap<usize, u64>,
    /// Triton relies on barriers alone, so only a kernel that has fences is held to them.
    pub uses_fences: bool,
}

impl Tcgen05 {
    pub fn new(blocks: usize) -> Self {
        Self { memories: (0..blocks).map(|_| TensorMemory::default()).collect(), ..Self::default() }
    }

    /// The ranks that an instruction with this `.cta_group` covers.
    pub fn ranks(&mut self, rank: usize, cta_group: usize) -> Result<std::ops::Range<usize>> {
        let is_consistent = *self.cta_group.get_or_insert(cta_group) == cta_group;
        ensure!(is_consistent, Undefined, "a kernel mixes cta_group::1 and cta_group::2");
        let has_peers = self.memories.len().is_multiple_of(cta_group);
        ensure!(has_peers, Undefined, "cta_group::2 in a cluster of {}", self.memories.len());
        let first = rank / cta_group * cta_group;
        Ok(first..first + cta_group)
    }

    pub fn begin(&mut self, rank: usize, access: Access) -> Result<()> {
        let acquired_at = self.acquired_at.get(&access.warp()).copied().unwrap_or(0);
        self.memories[rank].begin(access, self.uses_fences.then_some(acquired_at))
    }

    pub fn fence_after_sync(&mut self, warp: usize) {
        self.uses_fences = true;
        self.clock += 1;
        self.acquired_at.insert(warp, self.clock);
    }

    pub fn fence_before_sync(&mut self, rank: usize, warp: usize) {
        self.uses_fences = true;
        self.clock += 1;
        self.memories[rank].release(warp, self.clock);
    }

    pub fn issue(&mut self, thread: usize, work: Work, held: Held) -> Result<()> {
        for (rank, access) in &held {
            self.begin(*rank, access.clone())?;
        }
        self.queues.entry(thread).or_default().push_back((work, held));
        Ok(())
    }

    /// Completes a thread's work through its oldest commit. Work without one never completes.
    pub fn complete_oldest_commit(cluster: &mut Cluster, thread: usize) -> Result<()> {
        while let Some((work, held)) =
            cluster.tcgen05.queues.get_mut(&thread).and_then(VecDeque::pop_front)
        {
            match work {
                Work::Product(product) => product.compute(cluster)?,
                Work::Copy { source, rows, column } => {
                    let (rank, chunks) = (source.rank, source.finish(cluster)?);
                    cluster.tcgen05.memories[rank].fill(column, rows, chunks.as_flattened());
                }
                Work::Commit(barriers) => {
                    return barriers
                        .into_iter()
                        .try_for_each(|at| cluster.update_mbarrier(at, 1, 0));
                }
            }
            let unit = &mut cluster.tcgen05;
            unit.clock += 1;
            for (rank, access) in held {
                unit.memories[rank].complete(&access, unit.clock);
            }
        }
        Ok(())
    }
}
