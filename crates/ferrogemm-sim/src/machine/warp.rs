//! A warp, and how its lanes diverge and meet again.
//!
//! Lanes at the same instruction form a path. The path at the lowest address runs first, which
//! lets it catch up with the others, and instructions that need their lanes together wait for them.

use super::cluster::Cluster;
use super::context::Context;
use super::grid::{Dim3, Launch};
use super::registers::{Destination, Registers};
use super::special::Thread;
use super::wait::Wait;
use crate::fault::{Result, ensure};
use crate::memory::{GlobalMemory, POISON};

/// Far more than a test's kernel executes in one warp.
const INSTRUCTION_LIMIT: u64 = 50_000_000;

/// What the lanes that executed an instruction do next.
pub enum Flow {
    Next,
    /// Goes on, but probably after the others have acted on what it signalled.
    Signal,
    /// Goes on after the others have had their turn, since it may be spinning.
    Poll,
    /// Executes the instruction again after the others have had their turn.
    Linger,
    /// Executes the instruction again once the wait is over.
    Sleep(Wait),
    Jump(usize),
    /// Each target with its lanes.
    Scatter(Vec<(usize, u32)>),
    Exit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Ready,
    /// Can run, but is seldom chosen while anything is ready.
    Idle,
    Asleep(Wait),
}

#[derive(Clone, Copy)]
pub struct Path {
    pub pc: usize,
    pub lanes: u32,
    pub state: State,
}

pub struct Warp {
    /// Its block's rank in the cluster.
    pub rank: usize,
    /// Its index in the block.
    pub index: usize,
    pub registers: Registers,
    pub local: Vec<u8>,
    /// The lanes that have not exited.
    pub live: u32,
    /// In order of address.
    pub paths: Vec<Path>,
    /// Whether the current whole-warp instruction is being executed for the second time.
    pub is_resuming: bool,
    /// The generation of the cluster barrier that it has arrived in and not yet waited for.
    pub cluster_arrival: Option<u64>,
    /// The barrier that it last tested in vain.
    pub failed_test: Option<Wait>,
    pub executed: u64,
    pub polls: u64,
}

impl Warp {
    pub fn new(launch: &Launch, cluster: Dim3, rank: usize, index: usize) -> Self {
        let kernel = launch.kernel;
        let mut registers = Registers::poisoned(kernel.register_rows);
        for &(slot, preset) in &kernel.presets {
            let thread = |lane| Thread { launch, cluster, rank, index: (32 * index + lane) as u32 };
            let values = std::array::from_fn(|lane| preset.value(&thread(lane)));
            registers.write(Destination { slot, wide: true }, u32::MAX, &values);
        }
        let live = u32::MAX >> (32 * (index + 1)).saturating_sub(launch.threads_per_block());
        Self {
            rank,
            index,
            registers,
            local: vec![POISON; 32 * kernel.local_bytes],
            live,
            paths: vec![Path { pc: 0, lanes: live, state: State::Ready }],
            is_resuming: false,
            cluster_arrival: None,
            executed: 0,
            failed_test: None,
            polls: 0,
        }
    }

    fn add_path(&mut self, pc: usize, lanes: u32, state: State) {
        if lanes == 0 {
            return;
        }
        match self.paths.binary_search_by_key(&pc, |path| path.pc) {
            Ok(at) => {
                self.paths[at] =
                    Path { pc, lanes: lanes | self.paths[at].lanes, state: State::Ready }
            }
            Err(at) => self.paths.insert(at, Path { pc, lanes, state }),
        }
    }

    /// Runs its ready paths for up to `budget` instructions. A signal leaves its path in state
    /// `after_signal`.
    pub fn run(
        &mut self,
        cluster: &mut Cluster,
        global: &mut GlobalMemory,
        launch: &Launch,
        budget: u64,
        after_signal: State,
    ) -> Result<()> {
        let end = self.executed + budget;
        while self.executed < end
            && let Some(at) = self.paths.iter().position(|path| path.state == State::Ready)
        {
            let Path { pc, lanes, .. } = self.paths.remove(at);
            let meeting = self.paths.get(at).map(|path| path.pc);
            let mut context =
                Context { warp: self, cluster, global, launch, pc, present: lanes, active: lanes };
            context
                .run_straight(meeting, end)
                .and_then(|flow| context.follow(flow, after_signal))
                .map_err(|fault| fault.with_note(launch.kernel.describe(context.pc)))?;
        }
        Ok(())
    }
}

impl Context<'_> {
    /// Executes until control does something other than move on, or is about to reach `meeting`.
    fn run_straight(&mut self, meeting: Option<usize>, end: u64) -> Result<Flow> {
        ensure!(self.warp.executed < INSTRUCTION_LIMIT, Deadlock, "the warp loops without end");
        let instructions = &self.launch.kernel.instructions;
        loop {
            self.warp.executed += 1;
            self.active = self.present;
            let Some(instruction) = instructions.get(self.pc) else {
                return Ok(Flow::Exit);
            };
            let registers = &self.warp.registers;
            if let Some(guard) = instruction.guard {
                self.active &= registers.mask(guard);
            }
            if self.active != 0 {
                registers.check_unclaimed(&instruction.reads, &instruction.writes)?;
                match (instruction.execute)(self)? {
                    Flow::Next => {}
                    flow => return Ok(flow),
                }
            }
            if meeting == Some(self.pc + 1) || self.warp.executed >= end {
                return Ok(Flow::Next);
            }
            self.pc += 1;
        }
    }

    fn follow(&mut self, flow: Flow, after_signal: State) -> Result<()> {
        let (pc, present, active) = (self.pc, self.present, self.active);
        let warp = &mut *self.warp;
        match flow {
            Flow::Next => warp.add_path(pc + 1, present, State::Ready),
            Flow::Signal => warp.add_path(pc + 1, present, after_signal),
            Flow::Poll => {
                warp.polls += 1;
                warp.add_path(pc + 1, present, State::Idle);
            }
            Flow::Linger => warp.add_path(pc, present, State::Idle),
            Flow::Sleep(wait) => warp.add_path(pc, present, State::Asleep(wait)),
            Flow::Jump(target) => {
                warp.add_path(target, active, State::Ready);
                warp.add_path(pc + 1, present & !active, State::Ready);
            }
            Flow::Scatter(targets) => {
                targets
                    .into_iter()
                    .for_each(|(target, lanes)| warp.add_path(target, lanes, State::Ready));
                warp.add_path(pc + 1, present & !active, State::Ready);
            }
            Flow::Exit => {
                warp.live &= !active;
                warp.add_path(pc + 1, present & !active, State::Ready);
                for path in &mut warp.paths {
                    if matches!(path.state, State::Asleep(Wait::Lanes(_))) {
                        path.state = State::Ready;
                    }
                }
                if warp.live == 0 {
                    self.cluster.exit_warp(warp.rank, warp.cluster_arrival, self.global)?;
                }
            }
        }
        Ok(())
    }
}
