-- Fills, indexes, groups and thins a table in memory.
CREATE TABLE orders AS
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 45000)
    SELECT i AS id, 'c' || (i * 7919 % 9973) AS customer, printf('%.*c', 10 + i % 90, 'x') AS note FROM n;
CREATE INDEX by_customer ON orders (customer);
SELECT sum(length(notes)) FROM (SELECT group_concat(upper(note)) AS notes FROM orders GROUP BY customer);
DELETE FROM orders WHERE id % 3 = 0;
SELECT count(*) FROM orders;
