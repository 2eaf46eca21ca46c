//! What the kernels built on `common/elementwise.cuh` share: one block takes one tile.

use std::fmt::Display;

use super::source::{Constants, Source};
use crate::cuda::driver::Launch;
use crate::jit::{KernelField, kernel_struct};
use crate::{DType, Error, Result, Settings};

kernel_struct! {
    /// The size of one matrix, in elements and in tiles.
    pub(crate) struct TileGrid {
        rows: u32,
        cols: u32,
        tiles_down: u32,
        tiles_across: u32,
    }
}

/// The work of one block.
#[derive(Clone, Copy)]
pub(crate) struct TileShape {
    pub rows: usize,
    pub cols: usize,
    /// Neighbouring elements of a row that one thread moves together.
    pub chunk: usize,
    pub threads: u32,
    /// How many blocks must fit a multiprocessor, which bounds the registers.
    pub blocks_per_sm: u32,
}

impl TileShape {
    /// Tiles over a stack of matrices whose axes have passed validation.
    pub fn cover(&self, shape: [usize; 3], settings: Settings) -> Result<(TileGrid, Launch)> {
        let [batch, rows, cols] = shape;
        // A row without columns still has a scale to write.
        let (down, across) = (rows.div_ceil(self.rows), cols.div_ceil(self.cols).max(1));
        let Ok(blocks) = i32::try_from(batch.saturating_mul(down * across)) else {
            return Err(Error::Unsupported(format!(
                "shape {shape:?} has too many tiles to launch"
            )));
        };
        let [rows, cols, tiles_down, tiles_across] = [rows, cols, down, across].map(|n| n as u32);
        let launch = Launch::new(blocks as u32, self.threads, settings);
        Ok((TileGrid { rows, cols, tiles_down, tiles_across }, launch))
    }

    /// A translation unit whose entry point `name` runs `function` from `{header}.cuh`. Its
    /// `Config` has the tile, one type alias and the `constants`.
    pub fn source<P: KernelField>(
        &self,
        name: &str,
        function: [&str; 2],
        (alias, dtype): (&str, DType),
        constants: &Constants<'_>,
    ) -> String {
        self.source_with_types::<P>(name, function, &[(alias, Some(dtype))], constants)
    }

    /// The same with several aliases.
    pub fn source_with_types<P: KernelField>(
        &self,
        name: &str,
        [header, function]: [&str; 2],
        types: &[(&str, Option<DType>)],
        constants: &Constants<'_>,
    ) -> String {
        Source::new()
            .declare::<P>()
            .config("Config", types, &self.constants(constants), "")
            .include(header)
            .finish(name, self.threads, self.blocks_per_sm, &format!("{function}<Config>"))
    }

    /// The tile's constants, and then `more`.
    pub fn constants<'a>(&'a self, more: &Constants<'a>) -> Vec<(&'a str, &'a dyn Display)> {
        let tile: &Constants<'a> = &[
            ("TILE_ROWS", &self.rows),
            ("TILE_COLS", &self.cols),
            ("CHUNK", &self.chunk),
            ("THREADS", &self.threads),
        ];
        [tile, more].concat()
    }
}
