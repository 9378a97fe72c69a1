//! tungstenite's own reader and writer are the oracle.

use std::io::{Cursor, IoSlice};

use proptest::prelude::*;
use tungstenite::protocol::{Role, WebSocket};
use tungstenite::{Message, protocol::frame::Frame, protocol::frame::coding::*};

use super::*;
use crate::wire::testing::{read_sizes, seeded, split};

fn decode(side: Side, bytes: &[u8], sizes: &[usize]) -> (Vec<u8>, Vec<Step>) {
    let (mut decoder, mut stream, mut steps) = (Decoder::new(side), Vec::new(), Vec::new());
    for piece in split(bytes, sizes) {
        decoder.room()[..piece.len()].copy_from_slice(piece);
        decoder.filled(piece.len());
        loop {
            let mut out = vec![0; sizes[0]];
            match decoder.next(&mut out) {
                Step::NeedsMore => break,
                Step::Bytes(count) => stream.extend(&out[..count]),
                step @ Step::Ping(_) => steps.push(step),
                last => return (stream, steps.into_iter().chain([last]).collect()),
            }
        }
    }
    (stream, steps)
}

fn lines() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let piece = proptest::sample::select(vec![
        &b"a"[..],
        "é".as_bytes(),
        "🦀".as_bytes(),
        b"\xf0\x9f",
        b"\x92",
        &[b'x'; 130],
    ]);
    proptest::collection::vec(proptest::collection::vec(piece, 1..8).prop_map(|pieces| pieces.concat()), 0..6)
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn each_line_is_one_valid_text_message(lines in lines(), sizes in read_sizes(), is_client: bool) {
        let (side, peer) = if is_client { (Side::Client, Role::Server) } else { (Side::Server, Role::Client) };
        let stream: Vec<u8> = lines.iter().flat_map(|line| [line, &b"\n"[..]].concat()).collect();
        let mut encoder = Encoder::new(side);
        for mut piece in split(&stream, &sizes) {
            while !piece.is_empty() {
                piece = &piece[encoder.take(&[IoSlice::new(piece)])..];
            }
        }
        let mut socket = WebSocket::from_raw_socket(Cursor::new(encoder.output().to_vec()), peer, None);
        for line in &lines {
            prop_assert_eq!(socket.read().unwrap(), Message::text(String::from_utf8_lossy(line).into_owned()));
        }
        prop_assert!(socket.read().is_err());
    }

    #[test]
    fn each_message_is_one_line_however_it_is_cut(lines in lines(), sizes in read_sizes(), is_client: bool) {
        let (side, peer) = if is_client { (Side::Client, Role::Server) } else { (Side::Server, Role::Client) };
        let mut socket = WebSocket::from_raw_socket(Cursor::new(Vec::new()), peer, None);
        for line in &lines {
            let (start, rest) = line.split_at(sizes[0] % (line.len() + 1));
            socket.send(Message::Frame(Frame::message(start.to_vec(), OpCode::Data(Data::Binary), false))).unwrap();
            socket.send(Message::Ping("there?".into())).unwrap();
            socket.send(Message::Frame(Frame::message(rest.to_vec(), OpCode::Data(Data::Continue), true))).unwrap();
        }
        let (stream, steps) = decode(side, socket.get_ref().get_ref(), &sizes);
        prop_assert_eq!(stream, lines.iter().flat_map(|line| [line, &b"\n"[..]].concat()).collect::<Vec<u8>>());
        prop_assert!(steps.len() == lines.len() && steps.iter().all(|step| *step == Step::Ping(b"there?".to_vec())));
    }
}

#[test]
fn a_declared_size_allocates_nothing() {
    let frame = [&[0x81, 127][..], &(1u64 << 62).to_be_bytes(), b"{}"].concat();
    assert_eq!(decode(Side::Client, &frame, &[100]), (b"{}".to_vec(), vec![]));
}

#[test]
fn broken_frames_end_the_stream_behind_what_was_whole() {
    let faults: [&[u8]; 6] =
        [&[0x83, 0], &[0xc1, 0], &[0x81, 0x80, 1, 2, 3, 4], &[0x80, 0], &[0x09, 0], &[0x89, 126, 1, 0]];
    for fault in faults {
        let (stream, steps) = decode(Side::Client, &[b"\x81\x03{}\n", fault].concat(), &[100]);
        assert!(stream == b"{}\n" && matches!(steps[..], [Step::Broken(_)]), "{fault:?}");
    }
}
