//! Runs a decoded kernel: grids of clusters of blocks of warps.

pub mod cluster;
pub mod context;
pub mod grid;
mod races;
pub mod registers;
mod scheduler;
pub mod special;
pub mod wait;
pub mod warp;
