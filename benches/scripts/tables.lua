-- Makes tables, closures and strings for the collector to free.
local kept, total = {}, 0
for i = 1, 80000 do
    local point = { x = i, name = "p" .. i, path = { i, i + 1, i + 2 } }
    point.size = function() return #point.name + #point.path end
    kept[i % 20000 + 1] = point
    total = total + point.size()
end
print(total)
