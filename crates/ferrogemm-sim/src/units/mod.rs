//! The hardware that works beside the threads: barriers, copy engines and tensor cores.

pub mod barrier;
pub mod copy_queue;
pub mod matrix_layout;
pub mod mbarrier;
pub mod tcgen05;
pub mod tensor_core;
pub mod tensor_map;
pub mod tma;
