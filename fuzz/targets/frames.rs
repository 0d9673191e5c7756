//! Bytes from a container give the same frames however they are cut, and each frame survives a round trip.
#![no_main]

use berth_supervisor::protocol::{Codec, Frame};
use bytes::BytesMut;
use tokio_util::codec::Decoder;

fn decode<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
    let (mut buffer, mut frames) = (BytesMut::new(), Vec::new());
    for piece in pieces {
        buffer.extend_from_slice(piece);
        loop {
            match Codec
                .decode(&mut buffer)
                .map(|frame| frame.map(Frame::encode))
            {
                Ok(Some((header, payload))) => frames.push([&header[..], &payload].concat()),
                Ok(None) => break,
                Err(_) => return frames,
            }
        }
    }
    frames
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let frames = decode([bytes].into_iter());
    assert_eq!(decode(bytes.chunks(7)), frames);
    assert_eq!(decode(frames.iter().map(Vec::as_slice)), frames);
});
