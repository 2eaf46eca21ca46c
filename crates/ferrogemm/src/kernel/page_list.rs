//! What `common/page_list.cuh` is told of offsets, lengths and page tables.

use super::divisor::Divisor;
use crate::DType;
use crate::jit::kernel_struct;
use crate::page_table::Pages;
use crate::tensor::Matrices;

kernel_struct! {
    /// At address zero if there is none.
    pub(crate) struct IndexRow {
        address: u64,
        entry_bytes: u64,
        is_i64: u32,
    }
}

impl From<Option<Matrices>> for IndexRow {
    fn from(row: Option<Matrices>) -> Self {
        row.map_or_else(Self::default, |row| Self {
            address: row.address,
            entry_bytes: (row.col_stride * row.dtype.size()) as u64,
            is_i64: (row.dtype == DType::I64).into(),
        })
    }
}

kernel_struct! {
    pub(crate) struct PageList {
        /// Of `i32`, at address zero if nothing is listed.
        table: u64,
        row_bytes: u64,
        entry_bytes: u64,
        offsets: IndexRow,
        lengths: IndexRow,
        size: Divisor,
        count: i32,
        listed: i32,
        capacity: i32,
    }
}

impl From<Pages> for PageList {
    fn from(pages: Pages) -> Self {
        let bytes = |stride: usize| (stride * pages.table.dtype.size()) as u64;
        Self {
            table: if pages.listed == 0 { 0 } else { pages.table.address },
            row_bytes: bytes(pages.table.row_stride),
            entry_bytes: bytes(pages.table.col_stride),
            offsets: pages.offsets.into(),
            lengths: pages.lengths.into(),
            size: pages.size.into(),
            count: pages.count as i32,
            listed: pages.listed as i32,
            capacity: pages.capacity() as i32,
        }
    }
}
