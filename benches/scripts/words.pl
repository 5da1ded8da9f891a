# Indexes made-up lines by word, in a hash of arrays.
my $total = 0;
for my $round (1 .. 2) {
    my %index;
    for my $line (1 .. 8000) {
        my $text = join ' ', map { 'w' . ($line * $_ * 7919) % 30011 } 1 .. 6;
        push @{ $index{$_} }, { line => $line } for split ' ', $text;
    }
    $total += @$_ for values %index;
}
print "$total\n";
