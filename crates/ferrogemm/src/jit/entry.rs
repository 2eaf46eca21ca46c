//! The name and the bytes of one file of the disk cache.

use blake3::{Hash, Hasher, OUT_LEN};

use super::Artifact;
use super::nvrtc::Request;

/// Opens every entry and seeds every key, so that releases with other formats use other files.
const FORMAT: &[u8] = b"ferrogemm kernel 1\n";

/// A digest of everything that decides the compiler's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key(pub Hash);

impl Key {
    pub fn new(request: &Request, compiler: &str) -> Self {
        let mut bytes = FORMAT.to_vec();
        let options = request.options.join("\0");
        let headers = request.headers.iter().flat_map(|&(name, text)| [name, text]);
        for part in [compiler, &options, &request.name, &request.source].into_iter().chain(headers)
        {
            put_field(&mut bytes, part.as_bytes());
        }
        Self(blake3::hash(&bytes))
    }

    /// Covers the key too, so that an entry is valid under one name only.
    fn checksum(&self, body: &[u8]) -> Hash {
        Hasher::new_keyed(self.0.as_bytes()).update(body).finalize()
    }
}

/// The format line, a checksum, then the artifact's fields, each after its length.
pub(super) fn encode(key: &Key, artifact: &Artifact) -> Vec<u8> {
    let Artifact { name, cubin, ptx, log } = artifact;
    let mut body = Vec::new();
    for field in [name.as_bytes(), cubin, ptx.as_bytes(), log.as_bytes()] {
        put_field(&mut body, field);
    }
    [FORMAT, key.checksum(&body).as_bytes(), &body].concat()
}

pub(super) fn decode(key: &Key, bytes: &[u8]) -> Option<Artifact> {
    let (checksum, mut body) = bytes.strip_prefix(FORMAT)?.split_first_chunk::<OUT_LEN>()?;
    if key.checksum(body) != *checksum {
        return None;
    }
    let text = |bytes| String::from_utf8(bytes).ok();
    Some(Artifact {
        name: text(take_field(&mut body)?)?,
        cubin: take_field(&mut body)?,
        ptx: text(take_field(&mut body)?)?,
        log: text(take_field(&mut body)?)?,
    })
}

fn put_field(bytes: &mut Vec<u8>, field: &[u8]) {
    bytes.extend((field.len() as u64).to_le_bytes());
    bytes.extend_from_slice(field);
}

fn take_field(bytes: &mut &[u8]) -> Option<Vec<u8>> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (field, rest) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
    *bytes = rest;
    Some(field.to_vec())
}
