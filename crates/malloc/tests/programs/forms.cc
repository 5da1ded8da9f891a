// Every form of new and delete, failure, and threads that free each other's objects. With -DREPLACED the program
// has its own four basic forms, which all the others must then reach.
#include "support.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <string>
#include <thread>
#include <vector>

static thread_local int own_news, own_deletes;
static int handled;

#ifdef REPLACED
void *operator new(size_t size, std::align_val_t align) {
    void *block;
    while (!(block = memalign(size_t(align), size))) std::get_new_handler() ? std::get_new_handler()() : throw std::bad_alloc();
    return own_news++, block;
}
void *operator new(size_t size) { return operator new(size, std::align_val_t(16)); }
void operator delete(void *block) noexcept { own_deletes++, free(block); }
void operator delete(void *block, std::align_val_t) noexcept { own_deletes++, free(block); }
const int EXPECTED = 12;
#else
const int EXPECTED = 0;
#endif

static const std::align_val_t PAGE{4096};

static void every_form_pairs_up(size_t size) {
    auto plain = [](void *block) { return CHECK(is_served(block)), block; };
    auto aligned = [](void *block) { return CHECK(is_served(block) && is_aligned(block, 4096)), block; };
    own_news = own_deletes = 0;
    operator delete(plain(operator new(size)));
    operator delete(plain(operator new(size)), size);
    operator delete(plain(operator new(size, std::nothrow)), std::nothrow);
    operator delete[](plain(operator new[](size)));
    operator delete[](plain(operator new[](size)), size);
    operator delete[](plain(operator new[](size, std::nothrow)), std::nothrow);
    operator delete(aligned(operator new(size, PAGE)), PAGE);
    operator delete(aligned(operator new(size, PAGE)), size, PAGE);
    operator delete(aligned(operator new(size, PAGE, std::nothrow)), PAGE, std::nothrow);
    operator delete[](aligned(operator new[](size, PAGE)), PAGE);
    operator delete[](aligned(operator new[](size, PAGE)), size, PAGE);
    operator delete[](aligned(operator new[](size, PAGE, std::nothrow)), PAGE, std::nothrow);
    CHECK(own_news == EXPECTED && own_deletes == EXPECTED);
}

template <class Call> static void runs_the_handler_and_fails(bool throws, Call call) {
    handled = 0;
    std::set_new_handler([] { if (++handled == 3) std::set_new_handler(nullptr); });
    try {
        CHECK(!call(size_t(1) << 60) && !throws);
    } catch (const std::bad_alloc &) {
        CHECK(throws);
    }
    CHECK(handled == 3);
}

static void threads_free_each_others_objects() {
    std::mutex lock;
    std::map<uint64_t, std::string> shared;
    std::vector<std::thread> threads;
    for (uint64_t seed = 0; seed < 8; seed++) threads.emplace_back([&, state = seed]() mutable {
        for (int round = 0; round < 4000; round++) {
            uint64_t key = next_random(&state) % 2000;
            std::string text(next_random(&state) % (2 << next_random(&state) % 17), char(key));
            { std::lock_guard held(lock); shared[key].swap(text); }
            CHECK(is_filled(text.data(), int(key), text.size()));
        }
    });
    for (auto &thread : threads) thread.join();
}

extern "C" int run() {
    for (size_t size : {size_t(0), size_t(24), size_t(5000), MIB}) every_form_pairs_up(size);
    runs_the_handler_and_fails(true, [](size_t size) { return operator new(size); });
    runs_the_handler_and_fails(true, [](size_t size) { return operator new[](size); });
    runs_the_handler_and_fails(true, [](size_t size) { return operator new(size, PAGE); });
    runs_the_handler_and_fails(true, [](size_t size) { return operator new[](size, PAGE); });
    runs_the_handler_and_fails(false, [](size_t size) { return operator new(size, std::nothrow); });
    runs_the_handler_and_fails(false, [](size_t size) { return operator new[](size, std::nothrow); });
    runs_the_handler_and_fails(false, [](size_t size) { return operator new(size, PAGE, std::nothrow); });
    runs_the_handler_and_fails(false, [](size_t size) { return operator new[](size, PAGE, std::nothrow); });
    threads_free_each_others_objects();
    return 0;
}

int main() { return run(); }
