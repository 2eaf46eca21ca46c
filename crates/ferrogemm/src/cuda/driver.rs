//! The driver function table: all that the library asks of one device.

use std::time::Duration;

use super::tensor_map::{TensorMap, TensorMapSpec};
use crate::jit::Artifact;
use crate::{Error, Result, Settings};

/// A `CUstream`. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawStream(pub usize);

/// A `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawEvent(pub usize);

/// A `CUgraphExec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawGraph(pub usize);

/// Where the two sides of a copy are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From page-locked host memory.
    ToDevice,
    /// To page-locked host memory.
    ToHost,
    /// Both are on the device.
    OnDevice,
}

/// A loaded kernel. It stays valid as long as its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Function(pub usize);

/// The geometry of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads in a block, all along x.
    pub threads: u32,
    /// Blocks in a cluster, all along x. One means no cluster.
    pub cluster: u32,
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// Whether the kernel may start before its predecessor ends. It must then execute
    /// `griddepcontrol.wait` before touching global memory.
    pub dependent: bool,
}

impl Launch {
    /// A row of blocks, without clusters or dynamic shared memory.
    pub(crate) fn new(blocks: u32, threads: u32, settings: Settings) -> Self {
        let dependent = settings.dependent_launch;
        Self { grid: [blocks, 1, 1], threads, cluster: 1, shared_bytes: 0, dependent }
    }
}

/// One device's primary context, real or simulated. Any thread may call any method, and finds
/// its own current context unchanged afterwards.
///
/// Every method that takes a [`RawStream`] is unsafe: it must be a live stream of this driver.
/// The same holds for events and graphs, which a driver that runs nothing may leave out.
pub trait Driver: Send + Sync {
    /// Allocates at least one byte, aligned to 256.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Waits for the device, then frees.
    ///
    /// # Safety
    /// `address` must come from [`Driver::allocate`] or [`Driver::allocate_lasting`], and not be
    /// used again.
    unsafe fn free(&self, address: u64) -> Result<()>;

    /// Whether [`Driver::allocate_async`] works.
    fn has_memory_pools(&self) -> bool {
        true
    }

    /// Allocates in stream order, which a graph can capture.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn allocate_async(&self, bytes: usize, stream: RawStream) -> Result<u64>;

    /// The same for a buffer, which must not count towards what the pools of scratch memory keep.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn allocate_lasting(&self, bytes: usize, stream: RawStream) -> Result<u64> {
        // SAFETY: passed on from the caller.
        unsafe { self.allocate_async(bytes, stream) }
    }

    /// Host memory, aligned for any element, that lasts as long as the driver.
    fn allocate_page_locked(&self, _bytes: usize) -> Result<u64> {
        lacks("page-locked memory")
    }

    /// # Safety
    /// `address` must have been allocated in stream order, and no later work may use it.
    unsafe fn free_async(&self, address: u64, stream: RawStream) -> Result<()>;

    /// Copies after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// `address` must have room for `bytes`.
    unsafe fn copy_to_device(&self, address: u64, bytes: &[u8], stream: RawStream) -> Result<()>;

    /// Copies after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// `address` must hold `bytes.len()` bytes.
    unsafe fn copy_to_host(&self, bytes: &mut [u8], address: u64, stream: RawStream) -> Result<()>;

    /// Enqueues a copy, and does not wait.
    ///
    /// # Safety
    /// Both sides must have `bytes` bytes, apart from each other, until the copy ends.
    unsafe fn copy_async(
        &self,
        _: Direction,
        _from: u64,
        _to: u64,
        _bytes: usize,
        _: RawStream,
    ) -> Result<()> {
        lacks("copies")
    }

    /// Writes zeros after the stream's earlier work, and waits for that.
    ///
    /// # Safety
    /// `address` must have room for `bytes` bytes.
    unsafe fn fill_with_zeros(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.copy_to_device(address, &vec![0; bytes], stream) }
    }

    /// Makes a stream that does not synchronise with the default one.
    fn create_stream(&self) -> Result<RawStream>;

    /// # Safety
    /// `stream` must come from [`Driver::create_stream`] and not be used again.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Waits for the stream's work.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// An event that counts as done until it is recorded.
    fn create_event(&self, _is_timed: bool) -> Result<RawEvent> {
        lacks("events")
    }

    /// # Safety
    /// The event must not be used again.
    unsafe fn destroy_event(&self, _: RawEvent) -> Result<()> {
        lacks("events")
    }

    /// Moves the event to the end of the stream's work.
    ///
    /// # Safety
    /// Both must be live.
    unsafe fn record_event(&self, _: RawEvent, _: RawStream) -> Result<()> {
        lacks("events")
    }

    /// Holds the stream's later work back until the event's present place.
    ///
    /// # Safety
    /// Both must be live.
    unsafe fn wait_for_event(&self, _: RawStream, _: RawEvent) -> Result<()> {
        lacks("events")
    }

    /// # Safety
    /// The event must be live.
    unsafe fn is_event_done(&self, _: RawEvent) -> Result<bool> {
        lacks("events")
    }

    /// # Safety
    /// The event must be live.
    unsafe fn synchronize_event(&self, _: RawEvent) -> Result<()> {
        lacks("events")
    }

    /// For two timed events that are done. Zero if the end came first.
    ///
    /// # Safety
    /// Both must be live.
    unsafe fn time_between(&self, _start: RawEvent, _end: RawEvent) -> Result<Duration> {
        lacks("events")
    }

    /// From now on the stream's launches and copies are only recorded.
    ///
    /// # Safety
    /// The stream must be live.
    unsafe fn begin_capture(&self, _: RawStream) -> Result<()> {
        lacks("graphs")
    }

    /// # Safety
    /// The stream must be live.
    unsafe fn end_capture(&self, _: RawStream) -> Result<RawGraph> {
        lacks("graphs")
    }

    /// # Safety
    /// All memory that the graph uses must stay allocated until it ends.
    unsafe fn launch_graph(&self, _: RawGraph, _: RawStream) -> Result<()> {
        lacks("graphs")
    }

    /// # Safety
    /// The graph must not be used again.
    unsafe fn destroy_graph(&self, _: RawGraph) -> Result<()> {
        lacks("graphs")
    }

    /// Loads the artifact's one kernel and allows it `shared_bytes` of dynamic shared memory.
    fn load(&self, artifact: &Artifact, shared_bytes: u32) -> Result<Function>;

    /// The multiprocessors of the stream's green context, if it has one.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn partition(&self, _stream: RawStream) -> Result<Option<u32>> {
        Ok(None)
    }

    /// The most blocks of this launch that a cluster may have on the stream. A share of a GPU may
    /// allow fewer than the whole.
    ///
    /// # Safety
    /// `stream` must be live.
    unsafe fn largest_cluster(&self, _: Function, launch: &Launch, _: RawStream) -> Result<u32> {
        Ok(launch.cluster)
    }

    /// `cuTensorMapEncodeTiled`.
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Enqueues a kernel whose only parameter has the bytes `parameters`.
    ///
    /// # Safety
    /// The kernel must touch only memory that stays allocated until it ends.
    unsafe fn launch(
        &self,
        function: Function,
        launch: &Launch,
        stream: RawStream,
        parameters: &[u8],
    ) -> Result<()>;
}

fn lacks<T>(feature: &str) -> Result<T> {
    Err(Error::Unsupported(format!("this driver has no {feature}")))
}
