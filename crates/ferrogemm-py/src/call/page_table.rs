//! `ferrogemm.PageTable`, which torch.compile hands over as a plain tuple.

use ferrogemm::PageTable;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Call, Object};
use crate::error::{Failure, Result};

impl<'py> Call<'py> {
    pub fn page_table<'a>(
        &'a self,
        name: &'static str,
        object: &'a Object<'py>,
    ) -> Result<PageTable<'a>> {
        let Some(fields) = object.cast::<PyTuple>().ok().filter(|fields| fields.len() == 3) else {
            return Err(Failure::wrong_class(name, "a PageTable", object));
        };
        let field = |index| fields.get_item(index).map(|field| self.keep(field));
        let (pages, lengths, offsets) = (field(0)?, field(1)?, field(2)?);
        Ok(match offsets.is_none() {
            true => PageTable::dense(
                self.tensor("block_table", pages)?,
                self.tensor("lengths", lengths)?,
            ),
            false => PageTable::csr(
                self.tensor("offsets", offsets)?,
                self.tensor("pages", pages)?,
                self.optional("last_page_lengths", Some(lengths).filter(|given| !given.is_none()))?,
            ),
        })
    }
}
