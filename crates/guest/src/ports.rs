//! Sessions that carry TCP connections to and from the sandbox's loopback.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    time::Duration,
};

use super::{
    protocol::{ALL_STREAMS, Bytes, CHUNK_BYTES, Message},
    refusal::{Explain, Result},
    streams,
    thread_reserve::ThreadReserve,
};

/// Of one tunnel. Each is a thread here, and the SDK takes no more.
const MAX_STREAMS: usize = 256;
/// A tunnel has one queue for all of its connections, so one that is not read is given up.
const STALL_TIME: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

fn each_piece(mut from: &TcpStream, mut pass_on: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES / 2];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => pass_on(&buffer[..length])?,
        }
    }
}

pub fn dial(port: u16, mut reserve: ThreadReserve, main: &mut File) -> Result<()> {
    // Node's servers often take "localhost" for IPv6 alone.
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .or_else(|error| TcpStream::connect((Ipv6Addr::LOCALHOST, port)).map_err(|_| error));
    let server = server.while_trying(format_args!("connect to port {port} of the sandbox's loopback"))?;
    server.set_nodelay(true)?;
    let (mut from, mut to, (fed, all_fed)) = (main.try_clone()?, server.try_clone()?, mpsc::channel::<()>());
    reserve.start(move || {
        // A server may answer and close before it has read everything.
        while let Ok(Message::Data { bytes }) = Message::read(&mut from) {
            to.write_all(&bytes.0).ok();
        }
        to.shutdown(Shutdown::Write).ok();
        drop(fed);
    })?;
    drop(reserve);
    Message::Started.write(main)?;
    each_piece(&server, |piece| Message::data(piece).write(main))?;
    Message::Done.write(main)?;
    all_fed.recv().ok();
    Ok(())
}

struct Tunnel {
    to_agent: Mutex<File>,
    streams: Mutex<HashMap<u64, Arc<TcpStream>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tunnel {
    fn tell(&self, message: &Message) -> io::Result<()> {
        message.write(&mut *lock(&self.to_agent))
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        for (stream, accepted) in (ALL_STREAMS + 1..).zip(listener.incoming()) {
            let Ok(client) = accepted.map(Arc::new) else {
                std::thread::sleep(ACCEPT_PAUSE);
                continue;
            };
            if lock(&self.streams).len() < MAX_STREAMS {
                lock(&self.streams).insert(stream, client.clone());
                let tunnel = self.clone();
                if streams::thread(move || tunnel.carry(stream, &client)).is_err() {
                    lock(&self.streams).remove(&stream);
                }
            }
        }
    }

    fn carry(&self, stream: u64, client: &TcpStream) {
        let pass_on = |piece: &[u8]| self.tell(&Message::StreamData { stream, bytes: Bytes(piece.into()) });
        let prepared = client.set_nodelay(true).and_then(|()| client.set_write_timeout(Some(STALL_TIME)));
        prepared
            .and_then(|()| self.tell(&Message::Accepted { stream }))
            .and_then(|()| each_piece(client, pass_on))
            .ok();
        lock(&self.streams).remove(&stream);
        self.tell(&Message::StreamEnd { stream }).ok();
    }

    fn end(&self, ended: u64) {
        let streams = lock(&self.streams);
        let chosen = streams.iter().filter(|(stream, _)| [**stream, ALL_STREAMS].contains(&ended));
        chosen.for_each(|(_, client)| drop(client.shutdown(Shutdown::Both)));
    }
}

pub fn listen(port: u16, mut reserve: ThreadReserve, main: &mut File) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let listener = listener.while_trying(format_args!("listen on port {port} of the sandbox's loopback"))?;
    let tunnel = Arc::new(Tunnel { to_agent: Mutex::new(main.try_clone()?), streams: Mutex::default() });
    let (mut first, accepting) = (lock(&tunnel.to_agent), tunnel.clone());
    reserve.start(move || accepting.accept(&listener))?;
    Message::Started.write(&mut *first)?;
    drop((first, reserve));
    loop {
        match Message::read(main)? {
            Message::StreamData { stream, bytes } => {
                let client = lock(&tunnel.streams).get(&stream).cloned();
                if client.is_some_and(|client| (&*client).write_all(&bytes.0).is_err()) {
                    tunnel.end(stream);
                }
            }
            Message::StreamEnd { stream } => tunnel.end(stream),
            _ => return Ok(()),
        }
    }
}
