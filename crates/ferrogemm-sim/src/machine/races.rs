//! Holds an instruction to the causality order, and words the races that it finds.

use super::context::{Context, Space, resolve};
use super::registers::{Lanes, lanes};
use crate::causality::{Access, Moment, NarrowSignal, Site, Strand, Use};
use crate::fault::{Fault, Result, fault};
use crate::memory::SharedAddress;

fn noun(what: Use) -> &'static str {
    match what {
        Use::Read => "read",
        Use::Write => "write",
        Use::Atomic => "atomic update",
    }
}

impl Context<'_> {
    pub fn site(&self) -> Site {
        let warp = self.warp.rank * self.launch.warps_per_block() + self.warp.index;
        Site { warp, pc: self.pc }
    }

    /// Takes the accesses of the lanes in `mask` that went to shared memory.
    pub fn track(
        &mut self,
        space: Space,
        addresses: &Lanes,
        mask: u32,
        bytes: usize,
        what: Use,
    ) -> Result<()> {
        if matches!(space, Space::Global | Space::Local | Space::Param) {
            return Ok(());
        }
        let site = self.site();
        let mut lanes = lanes(mask).map(|lane| addresses[lane]).peekable();
        while let Some(address) = lanes.next() {
            if !matches!(resolve(space, address), Space::Shared | Space::ClusterShared) {
                continue;
            }
            // Neighbours within a chunk go as one access, which is quicker.
            let (mut end, chunk_end) = (address + bytes as u64, (address | 15) + 1);
            while let Some(next) =
                lanes.next_if(|&at| (address..=end).contains(&at) && at < chunk_end)
            {
                end = end.max(next + bytes as u64);
            }
            let (at, bytes) = (SharedAddress(address as u32), (end - address) as usize);
            self.check_order(at, bytes, what)?;
            let strand = if at.rank() == self.warp.rank { Strand::Own } else { Strand::Peer };
            let causality = &mut self.cluster.causality;
            causality.record(at, bytes, Access { what, moment: causality.now(site, strand) });
        }
        Ok(())
    }

    /// For an access through the generic proxy.
    #[inline]
    pub fn check_order(&self, at: SharedAddress, bytes: usize, what: Use) -> Result<()> {
        match self.cluster.causality.rival(self.site().warp, at, bytes, what) {
            Some(rival) => Err(self.race(noun(what), at, rival, false)),
            None => Ok(()),
        }
    }

    /// Takes an access through the async proxy, as it is issued.
    pub fn track_async(&mut self, rank: usize, chunks: &[usize], what: Use) -> Result<()> {
        let outcome = self.cluster.causality.access_async(self.site().warp, rank, chunks, what);
        outcome.map_err(|(rival, at, is_ordered)| {
            self.race(&format!("{} by the async proxy", noun(what)), at, rival, is_ordered)
        })
    }

    /// For whatever is about to signal an mbarrier.
    pub fn check_initialised(&self, barrier: SharedAddress) -> Result<()> {
        self.cluster.mbarrier(barrier)?;
        let Some(init) = self.cluster.causality.unseen_init(self.site().warp, barrier) else {
            return Ok(());
        };
        let lack = self.missing_link(init);
        let fault = fault!(Race, "the mbarrier at {barrier} is used with {lack} since its set-up");
        Err(fault.with_note(self.name_earlier("mbarrier.init", init)))
    }

    /// For a tcgen05 operation of a pair, which uses the memories of both blocks.
    pub fn check_pair_signals(&self, cta_group: usize) -> Result<()> {
        let applies = cta_group == 2 && self.cluster.tcgen05.uses_fences;
        let signal = self.cluster.causality.narrow_signal(self.site().warp).filter(|_| applies);
        let Some(NarrowSignal { arrival, wait }) = signal else { return Ok(()) };
        let fault = fault!(
            Race,
            "a pair's tcgen05 operation relies on a signal from the other block, \
             whose arrival and wait do not both have cluster scope"
        );
        let [arrival, wait] = [arrival, wait].map(|site| self.name_site(site));
        Err(fault.with_note(format_args!("the arrival: {arrival}\n  the wait: {wait}")))
    }

    #[cold]
    fn race(&self, later: &str, at: SharedAddress, rival: Access, is_ordered: bool) -> Fault {
        let lack =
            if is_ordered { "no fence.proxy.async" } else { self.missing_link(rival.moment) };
        let earlier = noun(rival.what);
        fault!(Race, "a {later} of {at} follows another access, with {lack} between them")
            .with_note(self.name_earlier(earlier, rival.moment))
    }

    fn missing_link(&self, earlier: Moment) -> &'static str {
        match usize::from(earlier.warp) / self.launch.warps_per_block() == self.warp.rank {
            true => "no release and acquire",
            false => "no release and acquire of cluster scope",
        }
    }

    fn name_earlier(&self, what: &str, moment: Moment) -> String {
        let site = Site { warp: moment.warp.into(), pc: moment.pc as usize };
        format!("the earlier {what}: {}", self.name_site(site))
    }

    fn name_site(&self, Site { warp, pc }: Site) -> String {
        let warps = self.launch.warps_per_block();
        format!(
            "warp {} of rank {}, {}",
            warp % warps,
            warp / warps,
            self.launch.kernel.describe(pc)
        )
    }
}
