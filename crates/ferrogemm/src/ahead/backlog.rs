//! The work that is still to be done ahead of calls, and the threads that do it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{process, thread};

use crate::cuda::recorder::RecordedKernel;
use crate::jit::{BuildOptions, compile, guard_exit, start_compiler};
use crate::op::rehearsal::LayerCall;
use crate::sample::Search;
use crate::{DeviceSpec, Error, Gpu, Result, Settings};

/// Up to this many tokens, each count is planned for. That takes about as long as two compiles.
const EACH_PLANNED: usize = 16384;
/// While the program goes on, workers take half of the cores, up to this many.
const MOST_IN_BACKGROUND: usize = 8;
/// While it waits they take all, up to this many. Each compile holds some hundred megabytes.
const MOST_WORKERS: usize = 32;
/// Not the lowest priority, since a call may have to wait for a compile that a worker began.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 10;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Target((u32, u32), BuildOptions);

impl Target {
    pub fn of(gpu: &Gpu) -> Self {
        let (capability, options) = gpu.target();
        Self(capability, options)
    }
}

struct Layer {
    call: Arc<dyn LayerCall>,
    device: DeviceSpec,
    settings: Settings,
    target: Target,
}

enum Task {
    Plan(Arc<Layer>, Search),
    Compile(RecordedKernel, Target),
}

#[derive(Default)]
struct State {
    /// By their fewest tokens, and then in order of arrival.
    tasks: BTreeMap<(usize, u64), Task>,
    arrivals: u64,
    /// How many failures were reported. Each begins a round in which all may be queued again.
    round: u64,
    /// Those of this round.
    layers: HashSet<String>,
    /// Each with the last round that queued it.
    kernels: HashMap<(RecordedKernel, Target), u64>,
    /// Those whose compiler was started.
    targets: HashSet<Target>,
    workers: usize,
    is_awaited: bool,
    is_closed: bool,
    failure: Option<Error>,
}

/// Layers to plan for and kernels to compile.
#[derive(Default)]
pub struct Backlog {
    state: Mutex<State>,
    idle: Condvar,
    /// The process that has the workers, if any has. Its forks lack them, and may find `state` locked.
    owner: AtomicU32,
}

impl Backlog {
    /// That of the process.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Backlog> = LazyLock::new(Backlog::default);
        &SHARED
    }

    /// Whether all is done, after waiting at most this long with every core at work. The first
    /// failure since the last report is then an error, and the next rehearsal tries again.
    pub fn wait(&'static self, patience: Duration) -> Result<bool> {
        let Some(mut state) = self.state() else { return Ok(true) };
        state.is_awaited = true;
        self.hire(&mut state)?;
        let waited = self.idle.wait_timeout_while(state, patience, |state| state.workers > 0);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        state.is_awaited = false;
        if state.workers > 0 {
            return Ok(false);
        }
        let Some(failure) = state.failure.take() else { return Ok(true) };
        state.layers.clear();
        state.round += 1;
        Err(failure)
    }

    /// Drops what has not begun and takes no more, since the process is about to exit. That is safe
    /// at once, but only after a [`wait`](Self::wait) do the exit handlers of C libraries run.
    pub fn close(&self) {
        if self.owner.load(Ordering::Relaxed) != 0 {
            guard_exit();
        }
        if let Some(mut state) = self.state() {
            state.is_closed = true;
            state.tasks.clear();
        }
    }

    /// How many distinct kernels were ever queued.
    pub fn kernel_count(&self) -> usize {
        self.state().map_or(0, |state| state.kernels.len())
    }

    /// None in a fork, which could not use its parent's GPUs anyway.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        let is_own = [0, process::id()].contains(&self.owner.load(Ordering::Relaxed));
        is_own.then(|| self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn add_kernels(
        &'static self,
        kernels: Vec<RecordedKernel>,
        target: Target,
    ) -> Result<()> {
        let Some(mut state) = self.state() else { return Ok(()) };
        if state.targets.insert(target) {
            start_compiler(target.0, target.1);
        }
        state.add_kernels(0, kernels, target);
        self.hire(&mut state)
    }

    pub(super) fn add_layer(
        &'static self,
        call: Arc<dyn LayerCall>,
        device: &DeviceSpec,
        settings: Settings,
        target: Target,
        most_tokens: usize,
    ) -> Result<()> {
        let description = format!("{:?}", (&call, device, settings, target, most_tokens));
        let Some(mut state) = self.state() else { return Ok(()) };
        if state.layers.insert(description) {
            let layer = Arc::new(Layer { call, device: device.clone(), settings, target });
            for search in searches(&*layer.call, most_tokens) {
                state.add(*search.tokens.start(), Task::Plan(layer.clone(), search));
            }
        }
        self.hire(&mut state)
    }

    fn hire(&'static self, state: &mut State) -> Result<()> {
        for _ in 0..state.most_workers().saturating_sub(state.workers).min(state.tasks.len()) {
            self.owner.store(process::id(), Ordering::Relaxed);
            match thread::Builder::new().name("ferrogemm-ahead".into()).spawn(|| self.work()) {
                Ok(_) => state.workers += 1,
                Err(_) if state.workers > 0 => break,
                Err(error) => {
                    return Err(Error::Unavailable(format!("no thread started: {error}")));
                }
            }
        }
        Ok(())
    }

    fn work(&'static self) {
        // On Linux this holds for one thread, and for those that it starts to compile.
        #[cfg(target_os = "linux")]
        // SAFETY: it takes no pointer.
        unsafe {
            libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS)
        };
        let lock = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = lock();
        while state.workers <= state.most_workers()
            && let Some(((tokens, _), task)) = state.tasks.pop_first()
        {
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(|| task.run()));
            state = lock();
            match outcome.unwrap_or_else(|_| Err(Error::Unsupported("planning panicked".into()))) {
                Ok((kernels, target)) => state.add_kernels(tokens, kernels, target),
                Err(error) => {
                    log::warn!("could not compile ahead: {error}");
                    state.failure.get_or_insert(error);
                }
            }
            // It fails only where there is no worker.
            let _ = self.hire(&mut state);
        }
        state.workers -= 1;
        if state.workers == 0 {
            self.idle.notify_all();
        }
    }
}

pub(super) fn searches(call: &dyn LayerCall, most_tokens: usize) -> impl Iterator<Item = Search> {
    Search::turns(most_tokens, |first| match first {
        ..=EACH_PLANNED => 1,
        _ => Search::safe_window(first, call.tokens_per_row()),
    })
}

impl State {
    fn add(&mut self, tokens: usize, task: Task) {
        self.arrivals += 1;
        if !self.is_closed {
            self.tasks.insert((tokens, self.arrivals), task);
        }
    }

    fn add_kernels(&mut self, tokens: usize, kernels: Vec<RecordedKernel>, target: Target) {
        for kernel in kernels {
            if self.kernels.insert((kernel.clone(), target), self.round) != Some(self.round) {
                self.add(tokens, Task::Compile(kernel, target));
            }
        }
    }

    fn most_workers(&self) -> usize {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
        match self.is_awaited {
            true => MOST_WORKERS.min(*CORES),
            false => (*CORES / 2).clamp(1, MOST_IN_BACKGROUND),
        }
    }
}

impl Task {
    /// The kernels that it found.
    fn run(&self) -> Result<(Vec<RecordedKernel>, Target)> {
        match self {
            Self::Plan(layer, search) => {
                // SAFETY: a search's stream only records.
                let call = |stream: &_, tokens| match unsafe { layer.call.make(stream, tokens) } {
                    // The rehearsal passed, so this is too many tokens for any call.
                    Err(Error::InvalidArgument { .. } | Error::Unsupported(_)) => Ok(()),
                    result => result,
                };
                Ok((search.kernels(&layer.device, layer.settings, call)?, layer.target))
            }
            &Self::Compile(ref kernel, target @ Target(capability, options)) => {
                compile(kernel, capability, options).map(|_| (Vec::new(), target))
            }
        }
    }
}
