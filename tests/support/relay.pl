# The guest's end of relay.py, which describes the frames. Usage: perl relay.pl DEVICE PORT...
use strict;
use warnings;
use IO::Select;
use IO::Socket::INET;

my ($device, @ports) = @ARGV;
$SIG{PIPE} = 'IGNORE';
open my $line, '+<:unix', $device or die "$device: $!";
my $watched = IO::Select->new($line);
my (%port_of, %number_of, %client_of);
for my $port (@ports) {
    my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$port", Listen => 16, ReuseAddr => 1) or die "$port: $!";
    $port_of{$listener} = $port;
    $watched->add($listener);
}

sub send_frame {
    my ($number, $port, $bytes) = @_;
    print {$line} pack('N n n/a*', $number, $port, $bytes) or die "$device: $!";
}

sub read_exactly {
    my ($count, $bytes) = (shift, '');
    sysread $line, $bytes, $count - length $bytes, length $bytes or die "$device has ended" while length $bytes < $count;
    return $bytes;
}

sub hang_up {
    my $client = shift;
    $watched->remove($client);
    delete $client_of{delete $number_of{$client}};
    close $client;
}

my $last_number = 0;
while (my @ready = $watched->can_read) {
    for my $handle (@ready) {
        if ($handle == $line) {
            my ($number, undef, $length) = unpack 'N n n', read_exactly(8);
            my $bytes = read_exactly($length);
            my $client = $client_of{$number} or next;
            $length ? print {$client} $bytes : hang_up($client);
        } elsif (my $port = $port_of{$handle}) {
            my $client = $handle->accept or next;
            $client_of{$number_of{$client} = ++$last_number} = $client;
            $watched->add($client);
            send_frame($last_number, $port, '');
        } elsif (my $number = $number_of{$handle}) {
            my $bytes = '';
            sysread $handle, $bytes, 16384 or hang_up($handle);
            send_frame($number, 0, $bytes);
        }
    }
}
