//! The causality order of the PTX memory model, for the shared memory of one cluster.
//!
//! Values still move as under sequential consistency. Beside them, each warp has a clock of the
//! accesses that barriers and fences have ordered before it. The lanes of a warp count as one thread.

mod clock;
mod history;

use std::collections::HashMap;

pub use clock::{Moment, Strand};
pub use history::{Access, Use};

use crate::memory::SharedAddress;
use clock::Clock;
use history::History;

/// Wider scopes add nothing for shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Block,
    Cluster,
}

/// Those of an arrival, which may release, or of a wait, which may acquire.
#[derive(Clone, Copy)]
pub struct Semantics {
    pub is_relaxed: bool,
    pub scope: Scope,
}

/// The instruction that a warp, counted across the cluster, is executing.
#[derive(Clone, Copy)]
pub struct Site {
    pub warp: usize,
    pub pc: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum BarrierName {
    Mbarrier(SharedAddress),
    Named { rank: usize, id: usize },
    Cluster,
}

impl BarrierName {
    fn rank(self) -> Option<usize> {
        match self {
            Self::Mbarrier(address) => Some(address.rank()),
            Self::Named { rank, .. } => Some(rank),
            Self::Cluster => None,
        }
    }
}

/// An arrival from another block and a wait that saw it, of which one had only block scope.
#[derive(Clone, Copy)]
pub struct NarrowSignal {
    pub arrival: Site,
    pub wait: Site,
}

/// What arrivals have released.
#[derive(Clone, Default)]
struct Message {
    /// By the scope that a wait needs to get it.
    clocks: [Clock; 2],
    /// An arrival from another block, of block scope if any was.
    remote: Option<(Site, Scope)>,
}

#[derive(Default)]
struct Channel {
    gathered: Message,
    /// What had been gathered when the last phase ended.
    delivered: Message,
    phases: u64,
    init: Option<Moment>,
}

#[derive(Default)]
struct WarpClocks {
    epoch: i32,
    seen: Clock,
    /// By scope: what its fences have prepared for relaxed arrivals to release.
    prepared: [Clock; 2],
    /// By scope: what its relaxed waits have left for a fence to acquire.
    observed: [Clock; 2],
    narrow_signal: Option<NarrowSignal>,
}

impl Scope {
    /// The indices of this scope and of those within it.
    fn and_narrower(self) -> std::ops::RangeInclusive<usize> {
        0..=self as usize
    }
}

pub struct Causality {
    warps_per_block: usize,
    warps: Vec<WarpClocks>,
    channels: HashMap<BarrierName, Channel>,
    /// By rank.
    histories: Vec<History>,
}

impl Causality {
    pub fn new(blocks: usize, warps_per_block: usize) -> Self {
        let mut causality = Self {
            warps_per_block,
            warps: (0..blocks * warps_per_block).map(|_| WarpClocks::default()).collect(),
            channels: HashMap::new(),
            histories: (0..blocks).map(|_| History::default()).collect(),
        };
        (0..blocks * warps_per_block).for_each(|warp| causality.tick(warp));
        causality
    }

    fn rank_of(&self, warp: usize) -> usize {
        warp / self.warps_per_block
    }

    pub fn now(&self, site: Site, strand: Strand) -> Moment {
        let epoch = self.warps[site.warp].epoch;
        Moment { warp: site.warp as u16, strand, epoch, pc: site.pc as u32 }
    }

    /// Parts a warp's later accesses from those that it has just released or fenced.
    fn tick(&mut self, warp: usize) {
        self.warps[warp].epoch += 1;
        for strand in Strand::ALL {
            let now = self.now(Site { warp, pc: 0 }, strand);
            self.warps[warp].seen.include(now);
        }
    }

    /// Accepts the strands that may touch the shared memory of this warp's block.
    fn in_block_of(&self, warp: usize) -> impl Fn(usize, Strand) -> bool + use<> {
        let first = self.rank_of(warp) * self.warps_per_block;
        let block = first..first + self.warps_per_block;
        move |warp, strand| block.contains(&warp) != (strand == Strand::Peer)
    }
}

/// Barriers and fences.
impl Causality {
    pub fn init(&mut self, site: Site, address: SharedAddress) {
        let channel = Channel { init: Some(self.now(site, Strand::Init)), ..Channel::default() };
        self.channels.insert(BarrierName::Mbarrier(address), channel);
    }

    /// The initialisation of an mbarrier, unless it is ordered before this warp.
    pub fn unseen_init(&self, warp: usize, address: SharedAddress) -> Option<Moment> {
        let init = self.channels.get(&BarrierName::Mbarrier(address))?.init;
        init.filter(|&init| !self.warps[warp].seen.follows(init))
    }

    pub fn arrive(&mut self, site: Site, barrier: BarrierName, semantics: Semantics) {
        let is_local = barrier.rank() == Some(self.rank_of(site.warp));
        let needed = if is_local { Scope::Block } else { Scope::Cluster };
        let message = &mut self.channels.entry(barrier).or_default().gathered;
        if is_local || semantics.scope == Scope::Cluster {
            let WarpClocks { seen, prepared, .. } = &self.warps[site.warp];
            let released = if semantics.is_relaxed { &prepared[needed as usize] } else { seen };
            message.clocks[needed as usize].join(released);
        }
        if !is_local && !matches!(message.remote, Some((_, Scope::Block))) {
            message.remote = Some((site, semantics.scope));
        }
        self.tick(site.warp);
    }

    /// The arrival of asynchronous work, which releases only that work's own writes.
    pub fn complete(&mut self, writes: Moment, address: SharedAddress) {
        let warp = usize::from(writes.warp);
        let is_local = address.rank() == self.rank_of(warp);
        let message =
            &mut self.channels.entry(BarrierName::Mbarrier(address)).or_default().gathered;
        message.clocks[usize::from(!is_local)].include(writes);
        self.tick(warp);
    }

    pub fn end_phase(&mut self, barrier: BarrierName) {
        let Channel { gathered, delivered, phases, .. } = self.channels.entry(barrier).or_default();
        for (delivered, gathered) in delivered.clocks.iter_mut().zip(&gathered.clocks) {
            delivered.join(gathered);
        }
        delivered.remote = gathered.remote.take();
        *phases += 1;
    }

    /// For a barrier that counts its own phases, since an exit can end one too.
    pub fn catch_up(&mut self, barrier: BarrierName, phases: u64) {
        while self.channels.entry(barrier).or_default().phases < phases {
            self.end_phase(barrier);
        }
    }

    /// A wait that has seen the end of the last phase.
    pub fn pass(&mut self, site: Site, barrier: BarrierName, semantics: Semantics) {
        let Some(Channel { delivered, .. }) = self.channels.get(&barrier) else { return };
        let WarpClocks { seen, observed, narrow_signal, .. } = &mut self.warps[site.warp];
        for scope in semantics.scope.and_narrower() {
            let clock = if semantics.is_relaxed { &mut observed[scope] } else { &mut *seen };
            clock.join(&delivered.clocks[scope]);
        }
        if let Some((arrival, scope)) = delivered.remote
            && [scope, semantics.scope].contains(&Scope::Block)
        {
            *narrow_signal = Some(NarrowSignal { arrival, wait: site });
        }
    }

    pub fn narrow_signal(&self, warp: usize) -> Option<NarrowSignal> {
        self.warps[warp].narrow_signal
    }

    pub fn acquire_fence(&mut self, warp: usize, scope: Scope) {
        let WarpClocks { seen, observed, .. } = &mut self.warps[warp];
        scope.and_narrower().for_each(|scope| seen.join(&observed[scope]));
    }

    pub fn release_fence(&mut self, warp: usize, scope: Scope, only_own_block: bool) {
        let in_block = self.in_block_of(warp);
        let WarpClocks { seen, prepared, .. } = &mut self.warps[warp];
        let released = seen.restricted(|warp, strand| !only_own_block || in_block(warp, strand));
        scope.and_narrower().for_each(|scope| prepared[scope].join(&released));
        self.tick(warp);
    }

    pub fn init_fence(&mut self, site: Site) {
        let inits = self.now(site, Strand::Init);
        self.warps[site.warp].prepared.iter_mut().for_each(|clock| clock.include(inits));
        self.tick(site.warp);
    }

    pub fn proxy_fence(&mut self, warp: usize, only_own_block: bool) {
        let in_block = self.in_block_of(warp);
        self.warps[warp].seen.fence(|warp, strand| !only_own_block || in_block(warp, strand));
        self.tick(warp);
    }
}

/// Accesses.
impl Causality {
    /// An access that this one, through the generic proxy, would race with.
    #[inline]
    pub fn rival(&self, warp: usize, at: SharedAddress, bytes: usize, what: Use) -> Option<Access> {
        let seen = &self.warps[warp].seen;
        let bytes = at.offset()..at.offset() + bytes;
        self.histories[at.rank()].rival(bytes, what, |earlier| seen.follows(earlier))
    }

    #[inline]
    pub fn record(&mut self, at: SharedAddress, bytes: usize, access: Access) {
        self.histories[at.rank()].record(at.offset()..at.offset() + bytes, access);
    }

    /// Takes an access to whole chunks through the async proxy. Fails with an access that it races
    /// with, the place, and whether only the proxy fence is missing.
    pub fn access_async(
        &mut self,
        warp: usize,
        rank: usize,
        chunks: &[usize],
        what: Use,
    ) -> Result<(), (Access, SharedAddress, bool)> {
        let (seen, history) = (&self.warps[warp].seen, &mut self.histories[rank]);
        for &offset in chunks {
            let rival = history.rival(offset..offset + 16, what, |at| seen.follows_fenced(at));
            if let Some(rival) = rival {
                return Err((rival, SharedAddress::new(rank, offset), seen.follows(rival.moment)));
            }
            if what == Use::Write {
                history.forget(offset);
            }
        }
        Ok(())
    }
}
