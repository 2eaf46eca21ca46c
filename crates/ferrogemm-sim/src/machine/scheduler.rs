//! Interleaves the warps and the asynchronous work of one cluster, in a seeded and hostile order:
//! asynchronous work mostly completes only once no warp can run without it.

use super::cluster::Cluster;
use super::grid::{Dim3, Launch};
use super::warp::{State, Warp};
use crate::causality::Site;
use crate::fault::{Fault, Result, fault};
use crate::memory::GlobalMemory;
use crate::random::Random;

/// How often a cluster polls before other clusters get a turn.
const POLLS_PER_TURN: u64 = 256;
/// While a warp is ready, one choice in this many still goes to late work.
const LATE_WORK_ODDS: usize = 24;

pub struct Scheduler {
    index: Dim3,
    cluster: Cluster,
    warps: Vec<Warp>,
}

impl Scheduler {
    pub fn new(launch: &Launch, index: Dim3) -> Self {
        let per_block = launch.warps_per_block();
        let warps = (0..launch.blocks_per_cluster() * per_block)
            .map(|warp| Warp::new(launch, index, warp / per_block, warp % per_block));
        Self { index, cluster: Cluster::new(launch), warps: warps.collect() }
    }

    /// Returns whether the cluster finished. If not, it may be polling for another cluster.
    pub fn run(
        &mut self,
        launch: &Launch,
        global: &mut GlobalMemory,
        random: &mut Random,
    ) -> Result<bool> {
        let (mut ready, mut idle) = (Vec::new(), Vec::new());
        let mut polls = 0;
        while polls < POLLS_PER_TURN {
            self.survey(&mut ready, &mut idle);
            let late = idle.len() + self.cluster.events.len();
            let chosen = if late > 0 && (ready.is_empty() || random.one_in(LATE_WORK_ODDS)) {
                let choice = random.below(late);
                let Some(&(warp, path)) = idle.get(choice) else {
                    self.complete_event(choice - idle.len(), launch, global)?;
                    continue;
                };
                self.warps[warp].paths[path].state = State::Ready;
                warp
            } else if !ready.is_empty() {
                ready[random.below(ready.len())]
            } else if std::mem::take(&mut self.cluster.prior_grid_running) {
                continue;
            } else if self.cluster.live_warps() == 0 {
                return Ok(true);
            } else {
                return Err(self.deadlock(launch));
            };
            let budget = 16 << random.below(10);
            let after_signal = if random.one_in(2) { State::Idle } else { State::Ready };
            let warp = &mut self.warps[chosen];
            let outcome = warp.run(&mut self.cluster, global, launch, budget, after_signal);
            polls += std::mem::take(&mut warp.polls);
            outcome.map_err(|fault| {
                fault.with_note(format_args!("in {}", self.name(launch, chosen)))
            })?;
        }
        self.cluster.prior_grid_running = false;
        Ok(false)
    }

    /// Wakes the paths whose wait is over, then lists the ready warps and the idle paths.
    fn survey(&mut self, ready: &mut Vec<usize>, idle: &mut Vec<(usize, usize)>) {
        ready.clear();
        idle.clear();
        for (index, warp) in self.warps.iter_mut().enumerate() {
            for (at, path) in warp.paths.iter_mut().enumerate() {
                if matches!(path.state, State::Asleep(wait) if wait.is_over(&self.cluster)) {
                    path.state = State::Ready;
                }
                match path.state {
                    State::Ready => ready.push(index),
                    State::Idle => idle.push((index, at)),
                    State::Asleep(_) => {}
                }
            }
        }
    }

    fn complete_event(
        &mut self,
        index: usize,
        launch: &Launch,
        global: &mut GlobalMemory,
    ) -> Result<()> {
        let event = self.cluster.events.swap_remove(index);
        let Site { warp, pc } = event.origin;
        (event.complete)(&mut self.cluster, global).map_err(|fault| {
            let fault = fault.with_note(launch.kernel.describe(pc));
            fault.with_note(format_args!("on completion, issued by {}", self.name(launch, warp)))
        })
    }

    fn name(&self, launch: &Launch, warp: usize) -> String {
        let Warp { rank, index, .. } = self.warps[warp];
        format!("warp {index} of block {:?}", launch.block_index(self.index, rank))
    }

    /// Lists who waits on what. Warps of a block that wait alike share an entry.
    pub fn deadlock(&self, launch: &Launch) -> Fault {
        let mut entries: Vec<(_, Vec<usize>)> = Vec::new();
        for warp in &self.warps {
            for path in &warp.paths {
                let key = (warp.rank, path.pc, path.state, path.lanes);
                match entries.iter_mut().find(|(known, _)| *known == key) {
                    Some((_, warps)) => warps.push(warp.index),
                    None => entries.push((key, vec![warp.index])),
                }
            }
        }
        let mut fault = fault!(Deadlock, "no thread can make progress");
        for ((rank, pc, state, lanes), warps) in entries {
            let block = launch.block_index(self.index, rank);
            let lanes =
                if lanes == u32::MAX { String::new() } else { format!(" (lanes {lanes:#x})") };
            let doing = match state {
                State::Asleep(wait) => format!("wait for {}", wait.describe(&self.cluster)),
                State::Ready | State::Idle => "spin".to_owned(),
            };
            let place = launch.kernel.describe(pc);
            fault = fault.with_note(format_args!(
                "warps {warps:?}{lanes} of block {block:?} {doing}\n    {place}"
            ));
        }
        fault
    }
}
