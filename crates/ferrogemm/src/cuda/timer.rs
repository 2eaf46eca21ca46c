//! Times calls on any device: on a GPU as graphs, which leaves the host's share out.

use std::thread;
use std::time::{Duration, Instant};

use crate::{Device, Graph, Result, Stream};

/// How long, and how often, to time each contestant.
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    /// Back-to-back calls in one timing.
    pub calls: usize,
    /// Timings of each contestant. At least one is taken.
    pub rounds: usize,
    /// A rest after each timing, since sustained load lowers a GPU's clocks.
    pub pause: Duration,
}

impl Timer {
    /// The median seconds of one call on each stream. The streams take turns, so that all meet the
    /// same clocks. `enqueue` is told the number of the call, so that it can rotate its inputs.
    ///
    /// # Safety
    /// The memory that the calls use must stay allocated, and unused by others, until this returns.
    pub unsafe fn seconds_per_call(
        &self,
        streams: &[Stream],
        mut enqueue: impl FnMut(&Stream, usize) -> Result<()>,
    ) -> Result<Vec<f64>> {
        let mut run = |stream: &Stream| (0..self.calls).try_for_each(|call| enqueue(stream, call));
        let mut contestants = Vec::new();
        for stream in streams {
            // SAFETY: the caller vouches for the memory, and each timing waits for its replays.
            let capture = || unsafe { stream.capture_unchecked(&mut run) };
            let graph = (stream.device() != Device::Cpu).then(capture);
            contestants.push((stream, graph.transpose()?, Vec::new()));
        }
        let rounds = self.rounds.max(1);
        for _ in 0..rounds {
            for (stream, graph, times) in &mut contestants {
                let start = Instant::now();
                times.push(match graph {
                    Some(graph) => time_of_replay(graph, stream)?,
                    None => run(stream).map(|()| start.elapsed())?,
                });
                thread::sleep(self.pause);
            }
        }
        let median = |mut times: Vec<Duration>| *times.select_nth_unstable(rounds / 2).1;
        let per_call = |(_, _, times)| median(times).as_secs_f64() / self.calls as f64;
        Ok(contestants.into_iter().map(per_call).collect())
    }
}

/// That of the second of two. The first keeps the device busy while the host submits it.
fn time_of_replay(graph: &mut Graph, stream: &Stream) -> Result<Duration> {
    graph.replay()?;
    let start = stream.record()?;
    graph.replay()?;
    stream.record()?.elapsed_since(&start)
}
