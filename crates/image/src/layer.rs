//! One layer's way from its source to the tree: counted, checked, decompressed and checked again.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result};
use model::image::digest::Checked;

use crate::{
    Progress,
    manifest::{Layer, Location},
    read_ahead::{Conveyed, convey},
    source::{Source, Stream},
    unpack::Unpacker,
};

const BUFFER_BYTES: usize = 256 << 10;
/// Tar pads the end of an archive with zeros. More than this is not padding.
const MAX_PADDING_BYTES: u64 = 16 << 20;
const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

pub fn apply(
    source: &dyn Source,
    layer: &Layer,
    unpacker: &mut Unpacker<'_>,
    progress: &Progress,
) -> Result<()> {
    read(source, layer, progress, |stored| unpack(stored, layer, |tar| unpacker.apply(tar)))
}

/// Makes the same checks of the digests, and unpacks nothing. What is longer than `max_bytes` fails them.
pub fn check(source: &dyn Source, layer: &Layer, progress: &Progress, max_bytes: u64) -> Result<()> {
    read(source, layer, progress, |stored| unpack(stored, layer, |tar| skip(tar, max_bytes)))
}

/// For a blob whose content is known.
pub fn check_blob(source: &dyn Source, layer: &Layer, progress: &Progress) -> Result<()> {
    read(source, layer, progress, |_| Ok(()))
}

fn skip(reader: impl Read, max_bytes: u64) -> Result<()> {
    Ok(io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, reader.take(max_bytes)), &mut io::sink())
        .map(drop)?)
}

fn read(
    source: &dyn Source,
    layer: &Layer,
    progress: &Progress,
    work: impl FnOnce(&mut dyn Read) -> Result<()>,
) -> Result<()> {
    let (stream, digest) = match &layer.location {
        Location::Blob(digest) => (source.blob(digest)?, Some(digest)),
        Location::File(path) => (source.file(path)?, None),
    };
    // One byte more than promised is enough to spoil the digest of a blob that is too long.
    let mut stored =
        Checked::new(progress.track(stream).take(layer.size.unwrap_or(u64::MAX).saturating_add(1)), digest);
    let unpacked = work(&mut stored);
    if unpacked.as_ref().is_err_and(|error| error.is::<crate::allowance::OverLimit>()) {
        return unpacked;
    }
    // Damage usually upsets the decompressor first, but the digest is the better explanation.
    skip(&mut stored, u64::MAX)?;
    stored.compare().and(unpacked)
}

fn unpack(
    stored: impl Read,
    layer: &Layer,
    work: impl FnOnce(&mut Conveyed) -> Result<()> + Send,
) -> Result<()> {
    let tar = decompress(BufReader::with_capacity(BUFFER_BYTES, stored))?;
    let mut content = Checked::new(tar, Some(&layer.content));
    convey(&mut content, |mut tar| work(&mut tar).and_then(|()| skip(tar, MAX_PADDING_BYTES)))?;
    content.compare().context("after decompression")
}

pub fn is_compressed(reader: &mut impl BufRead) -> io::Result<bool> {
    let start = reader.fill_buf()?;
    Ok(start.starts_with(GZIP) || start.starts_with(ZSTD))
}

/// Goes by the first bytes, as Docker does, because builders mislabel layers.
pub fn decompress<'a>(mut reader: impl BufRead + 'a) -> io::Result<Stream<'a>> {
    let mut start = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut start)?;
    let (gzip, zstd) = (start.starts_with(GZIP), start.starts_with(ZSTD));
    let whole = io::Cursor::new(start).chain(reader);
    Ok(match (gzip, zstd) {
        (true, _) => {
            Box::new(BufReader::with_capacity(BUFFER_BYTES, flate2::bufread::MultiGzDecoder::new(whole)))
        }
        (_, true) => Box::new(BufReader::with_capacity(BUFFER_BYTES, zstd::Decoder::with_buffer(whole)?)),
        _ => Box::new(whole),
    })
}
